"""One family of kernels for every norm. `other` is the residual or the gate, as `MODE` says."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import narrowed, read, sigmoid, steps, write
from popcorn.backends.popcorn.launch import Kernel

RMS = tl.constexpr(0)
CENTRED = tl.constexpr(1)
ADDED = tl.constexpr(2)
SWISH_GATED = tl.constexpr(3)
SIGMOID_GATED = tl.constexpr(4)


@triton.jit
def _input(x_at: tl.tensor, other_at: tl.tensor, total_at: tl.tensor, mask: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    x = read(x_at, mask)
    if MODE == ADDED:
        # The backward sees only the rounded sum, so that is what is normalised.
        total = narrowed(x + read(other_at, mask), total_at)
        tl.store(total_at, total, mask=mask)
        x = total.to(tl.float32)
    return x


@triton.jit
def _gate(g: tl.tensor, MODE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope."""
    value = sigmoid(g)
    slope = value * (1.0 - value)
    if MODE == SWISH_GATED:
        slope = value + g * slope
        value = g * value
    return value, slope


@Kernel
def forward(
    x_ptr: tl.tensor,
    other_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    total_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    x_stride: int,
    other_stride: int,
    width: int,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`stats` receives each row's reciprocal deviation, then each row's mean."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = row < rows
    x_at = x_ptr + row * x_stride + column
    y_at = y_ptr + row * width + column
    other_at = x_at
    total_at = y_at
    if other_ptr is not None:
        other_at = other_ptr + row * other_stride + column
    if total_ptr is not None:
        total_at = total_ptr + row * width + column

    mean = tl.zeros((ROWS, 1), tl.float32)
    if WIDE:
        if MODE == CENTRED:
            sums = tl.zeros((ROWS, BLOCK), tl.float32)
            for at in steps(0, width, BLOCK):
                sums += read(x_at + at, column < width - at)
            mean = tl.sum(sums, 1)[:, None] / width
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for at in steps(0, width, BLOCK):
            part = _input(x_at + at, other_at + at, total_at + at, column < width - at, MODE)
            part = tl.where(column < width - at, part - mean, 0.0)
            squares += part * part
    else:
        mask = live & (column < width)
        x = _input(x_at, other_at, total_at, mask, MODE)
        if MODE == CENTRED:
            mean = tl.sum(x, 1)[:, None] / width
            x = tl.where(mask, x - mean, 0.0)
        squares = x * x
    rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] / width + eps)

    if WIDE:
        for at in steps(0, width, BLOCK):
            part = _input(x_at + at, other_at + at, total_at + at, column < width - at, MODE)
            y = _affine((part - mean) * rstd, weight_ptr, bias_ptr, column + at, width, offset)
            if MODE >= SWISH_GATED:
                y *= _gate(read(other_at + at, column < width - at), MODE)[0]
            write(y_at + at, y, column < width - at)
    else:
        y = _affine(x * rstd, weight_ptr, bias_ptr, column, width, offset)
        if MODE >= SWISH_GATED:
            y *= _gate(read(other_at, mask), MODE)[0]
        write(y_at, y, mask)
    if stats_ptr is not None:
        tl.store(stats_ptr + row, rstd, mask=live)
        if MODE == CENTRED:
            tl.store(stats_ptr + rows + row, mean, mask=live)


@triton.jit
def _affine(
    normed: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, column: tl.tensor, width: int, offset: float
) -> tl.tensor:
    y = normed * (read(weight_ptr + column, column < width) + offset)
    if bias_ptr is not None:
        y += read(bias_ptr + column, column < width)
    return y


@triton.jit
def _normed(
    x_at: tl.tensor, stats_ptr: tl.tensor, row: tl.tensor, rows: int, mask: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    x = read(x_at, mask)
    rstd = read(stats_ptr + row, row < rows)
    if MODE == CENTRED:
        x = tl.where(mask, x - read(stats_ptr + rows + row, row < rows), 0.0)
    return x * rstd, rstd


@Kernel
def wide_row_sums(
    x_ptr: tl.tensor,
    other_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_stride: int,
    other_stride: int,
    dy_stride: int,
    width: int,
    rows: tl.int64,
    offset: tl.float32,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The two sums over a row that its gradient needs, for rows that `backward` sees a block at a time."""
    row = tl.program_id(0).to(tl.int64)
    along = tl.zeros((BLOCK,), tl.float32)
    plain = tl.zeros((BLOCK,), tl.float32)
    for at in steps(0, width, BLOCK):
        column = at + tl.arange(0, BLOCK)
        mask = column < width
        normed = _normed(x_ptr + row * x_stride + column, stats_ptr, row, rows, mask, MODE)[0]
        scaled = read(dy_ptr + row * dy_stride + column, mask) * (read(weight_ptr + column, mask) + offset)
        if MODE >= SWISH_GATED:
            scaled *= _gate(read(other_ptr + row * other_stride + column, mask), MODE)[0]
        along += scaled * normed
        plain += scaled
    tl.store(sums_ptr + row, tl.sum(along))
    tl.store(sums_ptr + rows + row, tl.sum(plain))


@Kernel
def backward(
    x_ptr: tl.tensor,
    other_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dgate_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    x_stride: int,
    other_stride: int,
    dy_stride: int,
    width: int,
    rows: tl.int64,
    groups: tl.int64,
    offset: tl.float32,
    MODE: tl.constexpr,
    WEIGHT_GRAD: tl.constexpr,
    BIAS_GRAD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each program walks every `groups`-th tile of rows, and keeps its share of the parameters' gradients.

    Under ADDED, `x` is the sum and `other` the gradient that reached the sum directly.
    """
    group = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    if sums_ptr is not None:
        column += (group // groups).to(tl.int32) * BLOCK
        group = group % groups
    inside = column < width
    weight = read(weight_ptr + column, inside) + offset
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)

    for first in steps(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        row = (first + tl.arange(0, ROWS))[:, None]
        mask = (row < rows) & inside
        dy = read(dy_ptr + row * dy_stride + column, mask)
        normed, rstd = _normed(x_ptr + row * x_stride + column, stats_ptr, row, rows, mask, MODE)
        if other_ptr is not None:
            other = read(other_ptr + row * other_stride + column, mask)
        if MODE >= SWISH_GATED:
            gate, slope = _gate(other, MODE)
            if dgate_ptr is not None:
                ungated = normed * weight
                if bias_ptr is not None:
                    ungated += read(bias_ptr + column, inside)
                write(dgate_ptr + row * width + column, dy * ungated * slope, mask)
            dy *= gate
        if WEIGHT_GRAD:
            dweight += dy * normed
        if BIAS_GRAD:
            dbias += dy
        if dx_ptr is not None:
            scaled = dy * weight
            if sums_ptr is not None:
                along = read(sums_ptr + row, row < rows)
                plain = read(sums_ptr + rows + row, row < rows)
            else:
                along = tl.sum(scaled * normed, 1)[:, None]
                plain = tl.sum(scaled, 1)[:, None]
            dx = scaled - normed * (along / width)
            if MODE == CENTRED:
                dx -= plain / width
            dx *= rstd
            if MODE == ADDED and other_ptr is not None:
                dx += other
            write(dx_ptr + row * width + column, dx, mask)

    if WEIGHT_GRAD:
        tl.store(partial_ptr + group * width + column, tl.sum(dweight, 0)[None, :], mask=inside)
    if BIAS_GRAD:
        tl.store(partial_ptr + (groups + group) * width + column, tl.sum(dbias, 0)[None, :], mask=inside)


@triton.jit
def _sum_groups(
    partial_ptr: tl.tensor, out_ptr: tl.tensor, width: int, groups: int, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in steps(0, groups, ROWS):
        group = (first + tl.arange(0, ROWS))[:, None]
        sums += read(partial_ptr + group * width + column[None, :], (group < groups) & (column < width)[None, :])
    write(out_ptr + column, tl.sum(sums, 0), column < width)


@Kernel
def sum_partials(
    partial_ptr: tl.tensor,
    dweight_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    width: int,
    groups: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds the shares in a fixed order. Atomics would give different bits on each run."""
    if dweight_ptr is not None:
        _sum_groups(partial_ptr, dweight_ptr, width, groups, ROWS, BLOCK)
    if dbias_ptr is not None:
        _sum_groups(partial_ptr + groups * width, dbias_ptr, width, groups, ROWS, BLOCK)
