"""The gate of an MLP in float8. Neither its result nor its gradients ever reach memory in a wider format."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.float8.operand_kernels import shares, tile
from popcorn.backends.popcorn.float8.rounding import (
    E4M3_CEILING,
    exponents,
    inverse,
    read_float8,
    scales_for,
    write_float8,
)
from popcorn.backends.popcorn.glu import _CUBIC, _LINEAR, _share
from popcorn.backends.popcorn.language import read
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _gated(
    a_at: tl.tensor, b_at: tl.tensor, column: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    a, b = read(a_at + column, live & (column < WIDTH)), read(b_at + column, live & (column < WIDTH))
    return a, b, a * _share(a, GELU) * b


@Kernel
def forward(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    hidden_scales_ptr: tl.tensor,
    both_ptr: tl.tensor,
    both_scales_ptr: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`both` gets `a` beside `b`, for the backward. The compiler keeps a row of one block in registers."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live, a_at, b_at = row < rows, a_ptr + row * WIDTH, b_ptr + row * WIDTH
    of_hidden, of_both = tl.zeros((ROWS, BLOCK), tl.int32), tl.zeros((ROWS, BLOCK), tl.int32)
    for at in tl.static_range(0, WIDTH, BLOCK):
        a, b, hidden = _gated(a_at, b_at, tl.arange(0, BLOCK)[None, :] + at, live, WIDTH, GELU)
        of_hidden = tl.maximum(of_hidden, exponents(hidden))
        of_both = tl.maximum(of_both, tl.maximum(exponents(a), exponents(b)))
    hidden_scales = scales_for(tl.max(of_hidden, 1)[:, None], hidden_ptr)
    scales = scales_for(tl.max(of_both, 1)[:, None], hidden_ptr)
    for at in tl.static_range(0, WIDTH, BLOCK):
        column = tl.arange(0, BLOCK)[None, :] + at
        mask = live & (column < WIDTH)
        a, b, hidden = _gated(a_at, b_at, column, live, WIDTH, GELU)
        write_float8(hidden_ptr + row * WIDTH + column, hidden * inverse(hidden_scales), mask)
        if both_ptr is not None:
            write_float8(both_ptr + row * (2 * WIDTH) + column, a * inverse(scales), mask)
            write_float8(both_ptr + row * (2 * WIDTH) + WIDTH + column, b * inverse(scales), mask)
    tl.store(hidden_scales_ptr + row, hidden_scales, mask=live)
    if both_ptr is not None:
        tl.store(both_scales_ptr + row, scales, mask=live)


@Kernel
def gradient_scales(
    dy_ptr: tl.tensor,
    dy_scales_ptr: tl.tensor,
    down_scales_ptr: tl.tensor,
    both_scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From a bound on each token's gradients, which lets `backward` work in tiles and so write both layouts."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    live, sums = row < rows, tl.zeros((ROWS, BLOCK), tl.float32)
    for at in tl.static_range(0, WIDTH, BLOCK):
        column = tl.arange(0, BLOCK)[None, :] + at
        dy = read_float8(dy_ptr + row * WIDTH + column, live & (column < WIDTH))
        sums += tl.abs(dy) * read(down_scales_ptr + column, column < WIDTH)
    reach = tl.sum(sums, 1)[:, None] * read(dy_scales_ptr + row, live) * E4M3_CEILING
    bound = reach * (read(both_scales_ptr + row, live) * E4M3_CEILING)
    tl.store(out_ptr + row, scales_for(exponents(bound), dy_ptr), mask=live)


@Kernel
def backward(
    both_ptr: tl.tensor,
    both_scales_ptr: tl.tensor,
    hidden_scales_ptr: tl.tensor,
    dhidden_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    dboth_ptr: tl.tensor,
    dboth_columns_ptr: tl.tensor,
    hidden_columns_ptr: tl.tensor,
    rows: tl.int64,
    span: int,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the gradients by rows and by columns, and the gate's result by columns. Whole tiles make up `span`."""
    row, column = tile(WIDTH, ROWS, BLOCK)
    live, inside = row < rows, column < WIDTH
    by_rows, by_columns = row * (2 * WIDTH) + column, column.to(tl.int64) * span + row
    both_scales = read(both_scales_ptr + row, live)
    a = read_float8(both_ptr + by_rows, live & inside) * both_scales
    b = read_float8(both_ptr + by_rows + WIDTH, live & inside) * both_scales
    share = _share(a, GELU)
    # Every load comes before the first store, which it could not be moved past.
    if hidden_columns_ptr is not None:
        hidden = a * share * b * inverse(read(hidden_scales_ptr + row, live))
    if dhidden_ptr is not None:
        scales = read(scales_ptr + row, live)
        dhidden = read(dhidden_ptr + row * WIDTH + column, live & inside)
        slope = a * share * (1.0 - share)
        if GELU:
            slope *= _LINEAR + 3.0 * _CUBIC * a * a
        da, db = dhidden * b * (share + slope) * inverse(scales), dhidden * (a * share) * inverse(scales)
        if dboth_columns_ptr is not None:
            factor = shares(scales * read(x_scales_ptr + row, live), largest_ptr)
        if dboth_ptr is not None:
            write_float8(dboth_ptr + by_rows, da, live & inside)
            write_float8(dboth_ptr + by_rows + WIDTH, db, live & inside)
        if dboth_columns_ptr is not None:
            write_float8(dboth_columns_ptr + by_columns, da * factor, inside)
            write_float8(dboth_columns_ptr + (column + WIDTH).to(tl.int64) * span + row, db * factor, inside)
    if hidden_columns_ptr is not None:
        write_float8(hidden_columns_ptr + by_columns, hidden, inside)
