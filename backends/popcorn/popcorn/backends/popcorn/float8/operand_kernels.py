"""Kernels that make a product's operands: rows in float8, and their transposed copy on one scale."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.float8.rounding import (
    SMALLEST_SCALE,
    exponents,
    in_bfloat16,
    inverse,
    read_bytes,
    read_float8,
    scales_for,
    to_float8,
    write_float8,
)
from popcorn.backends.popcorn.language import read, steps
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _block(rows_at: tl.tensor, column: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return in_bfloat16(tl.load(rows_at + column, mask=live & (column < WIDTH), other=0.0))


@triton.jit
def _exponent(rows_at: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    found = exponents(_block(rows_at, column, live, WIDTH))
    for at in tl.static_range(BLOCK, WIDTH, BLOCK):
        found = tl.maximum(found, exponents(_block(rows_at, column + at, live, WIDTH)))
    return found


@triton.jit
def _round(
    rows_at: tl.tensor, out_at: tl.tensor, factor: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The compiler keeps a row of one block in registers. Further blocks come from the cache."""
    for at in tl.static_range(0, WIDTH, BLOCK):
        column = tl.arange(0, BLOCK)[None, :] + at
        write_float8(out_at + column, _block(rows_at, column, live, WIDTH) * factor, live & (column < WIDTH))


@Kernel
def quantise(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    third_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    first_stride: int,
    second_stride: int,
    third_stride: int,
    rows: tl.int64,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One matrix, or three of these widths side by side."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live, first_at, out_at = row < rows, first_ptr + row * first_stride, out_ptr + row * (FIRST + SECOND + THIRD)
    found = _exponent(first_at, live, FIRST, BLOCK)
    if second_ptr is not None:
        second_at, third_at = second_ptr + row * second_stride, third_ptr + row * third_stride
        found = tl.maximum(found, _exponent(second_at, live, SECOND, BLOCK))
        found = tl.maximum(found, _exponent(third_at, live, THIRD, BLOCK))
    scales = scales_for(tl.max(found, 1)[:, None], out_ptr)
    _round(first_at, out_at, inverse(scales), live, FIRST, BLOCK)
    if second_ptr is not None:
        _round(second_at, out_at + FIRST, inverse(scales), live, SECOND, BLOCK)
        _round(third_at, out_at + FIRST + SECOND, inverse(scales), live, THIRD, BLOCK)
    tl.store(scales_ptr + row, scales, mask=live)


@Kernel
def quantise_changed(
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    stride: int,
    rows: tl.int64,
    is_new: tl.int64,
    WIDTH: tl.constexpr,
    START: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """All rows of a new copy. Of an old one, those whose first values are no longer `starts`."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live, rows_at, column = row < rows, weight_ptr + row * stride, tl.arange(0, START)[None, :]
    starts_at, changed = starts_ptr + row * START + column, is_new != 0
    if is_new == 0:
        changed = tl.max((read(rows_at + column, live) != read(starts_at, live)).to(tl.int32)) != 0
    if changed:
        start = tl.load(rows_at + column, mask=live)
        scales = scales_for(tl.max(_exponent(rows_at, live, WIDTH, BLOCK), 1)[:, None], out_ptr)
        _round(rows_at, out_ptr + row * WIDTH, inverse(scales), live, WIDTH, BLOCK)
        tl.store(scales_ptr + row, scales, mask=live)
        # Each thread has compared before any of them overwrites what it compared with.
        tl.debug_barrier()
        tl.store(starts_at, start, mask=live)


@triton.jit
def _largest_of(
    found: tl.tensor, scales_ptr: tl.tensor, others_ptr: tl.tensor, count: int, BLOCK: tl.constexpr
) -> tl.tensor:
    for at in steps(0, count, BLOCK):
        place = at + tl.arange(0, BLOCK)
        scales = read(scales_ptr + place, place < count)
        if others_ptr is not None:
            scales *= read(others_ptr + place, place < count)
        found = tl.maximum(found, exponents(scales))
    return found


@triton.jit
def _fill(out_ptr: tl.tensor, value: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    for at in steps(0, count, BLOCK):
        place = at + tl.arange(0, BLOCK)
        tl.store(out_ptr + place, value, mask=place < count)


@Kernel
def largest_scale(
    first_ptr: tl.tensor,
    others_ptr: tl.tensor,
    second_ptr: tl.tensor,
    third_ptr: tl.tensor,
    out_ptr: tl.tensor,
    one_ptr: tl.tensor,
    first: tl.int64,
    second: tl.int64,
    third: tl.int64,
    copies: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Of `first * others`, `second` and `third`. A product wants `copies` of it, and a one for its partner."""
    found = _largest_of(tl.zeros((BLOCK,), tl.int32), first_ptr, others_ptr, first, BLOCK)
    if second_ptr is not None:
        found = _largest_of(found, second_ptr, None, second, BLOCK)
    if third_ptr is not None:
        found = _largest_of(found, third_ptr, None, third, BLOCK)
    _fill(out_ptr, tl.maximum(tl.max(found).to(tl.float32, bitcast=True), SMALLEST_SCALE), copies, BLOCK)
    if one_ptr is not None:
        tl.store(one_ptr, 1.0)


@triton.jit
def tile(width: int, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns."""
    blocks = (width + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row[:, None], (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]


@triton.jit
def shares(scales: tl.tensor, largest_ptr: tl.tensor) -> tl.tensor:
    return scales * inverse(tl.load(largest_ptr))


@Kernel
def transpose(
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    others_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int64,
    width: int,
    first: int,
    span: int,
    out_stride: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fills `span` columns of the result from its column `first`, with zeros past `rows`.

    With `scales`, each row is first multiplied by its share of the largest.
    """
    row, column = tile(width, ROWS, BLOCK)
    live, inside, values_at = row < rows, column < width, values_ptr + row * width + column
    if scales_ptr is None:
        values = read_bytes(values_at, live & inside)
    else:
        scales = read(scales_ptr + row, live)
        if others_ptr is not None:
            scales *= read(others_ptr + row, live)
        values = to_float8(read_float8(values_at, live & inside) * shares(scales, largest_ptr), out_ptr)
    tl.store(out_ptr + column.to(tl.int64) * out_stride + first + row, values, mask=(row < span) & inside)
