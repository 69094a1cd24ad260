"""An RMS norm after an optional residual add, which also writes its result and its gradient in float8."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.float8.rounding import write_rows
from popcorn.backends.popcorn.language import narrowed, read, steps
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _places(row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In runs of eight. To store sixteen float8s at once, a thread would have to swap values with the others."""
    return tl.max_contiguous(row * WIDTH + column, (1, 8))


@Kernel
def forward(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    total_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live, place = row < rows, _places(row, column, WIDTH)
    mask = live & (column < WIDTH)
    weight, x = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0), read(x_ptr + place, mask)
    if residual_ptr is not None:
        total = narrowed(x + read(residual_ptr + place, mask), total_ptr)
        tl.store(total_ptr + place, total, mask=mask)
        x = total.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] * (1.0 / WIDTH) + eps)
    y = narrowed(x * rstd * (weight.to(tl.float32) + offset), y_ptr)
    tl.store(y_ptr + place, y, mask=mask)
    tl.store(rstd_ptr + row, rstd, mask=live)
    write_rows(copy_ptr + place, scales_ptr + row, y, mask, live)


@Kernel
def backward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rstd_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dtotal_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    rows: tl.int64,
    groups: tl.int64,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program walks every `groups`-th tile of rows, and keeps its share of the weight's gradient."""
    group, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    weight, dweight = read(weight_ptr + column, column < WIDTH) + offset, tl.zeros((ROWS, BLOCK), tl.float32)
    for first in steps(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS))[:, None]
        live, place = row < rows, _places(row, column, WIDTH)
        mask = live & (column < WIDTH)
        rstd, dy = read(rstd_ptr + row, live), read(dy_ptr + place, mask)
        normed = read(x_ptr + place, mask) * rstd
        if dtotal_ptr is not None:
            dtotal = read(dtotal_ptr + place, mask)
        dweight += dy * normed
        dy *= weight
        dx = (dy - normed * (tl.sum(dy * normed, 1)[:, None] * (1.0 / WIDTH))) * rstd
        if dtotal_ptr is not None:
            dx += dtotal
        stored = narrowed(dx, dx_ptr)
        tl.store(dx_ptr + place, stored, mask=mask)
        if copy_ptr is not None:
            write_rows(copy_ptr + place, scales_ptr + row, stored, mask, live)
    if partial_ptr is not None:
        tl.store(partial_ptr + group * WIDTH + column, tl.sum(dweight, 0)[None, :], mask=column < WIDTH)
