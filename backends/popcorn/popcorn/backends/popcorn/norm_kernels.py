"""One family of kernels for every norm. `other` is the residual or the gate, as `MODE` says."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import narrowed, read, row_sums, sigmoid, steps, write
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


@triton.jit
def _parameters(
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Left in their own dtype, in which they take half the registers."""
    weight = tl.load(weight_ptr + column, mask=column < WIDTH, other=0.0)
    bias = weight
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column, mask=column < WIDTH, other=0.0)
    return weight, bias


@triton.jit
def _finish(
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    g: tl.tensor,
    offset: float,
    BIASED: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    scale = weight.to(tl.float32)
    if MODE == ADDED:
        scale += offset
    y = normed * scale
    if BIASED:
        y += bias.to(tl.float32)
    if MODE >= SWISH_GATED:
        y *= _gate(g.to(tl.float32), MODE)[0]
    return y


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
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`stats` receives each row's reciprocal deviation, then each row's mean."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = row < rows
    x_at = x_ptr + row * x_stride + column
    y_at = y_ptr + row * WIDTH + column
    other_at = x_at
    total_at = y_at
    if other_ptr is not None:
        other_at = other_ptr + row * other_stride + column
    if total_ptr is not None:
        total_at = total_ptr + row * WIDTH + column

    mean = tl.zeros((ROWS, 1), tl.float32)
    if WIDTH <= BLOCK:
        mask = live & (column < WIDTH)
        # Every load is issued before the reduction, whose barrier would otherwise put them in series.
        weight, bias = _parameters(weight_ptr, bias_ptr, column, WIDTH)
        g = weight
        if MODE >= SWISH_GATED:
            g = tl.load(other_at, mask=mask, other=0.0)
        x = _input(x_at, other_at, total_at, mask, MODE)
        if MODE == CENTRED:
            mean = tl.sum(x, 1)[:, None] * (1.0 / WIDTH)
            x = tl.where(column < WIDTH, x - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] * (1.0 / WIDTH) + eps)
        write(y_at, _finish(x * rstd, weight, bias, g, offset, bias_ptr is not None, MODE), mask)
    else:
        if MODE == CENTRED:
            sums = tl.zeros((ROWS, BLOCK), tl.float32)
            for at in range(0, WIDTH, BLOCK):
                sums += read(x_at + at, column < WIDTH - at)
            mean = tl.sum(sums, 1)[:, None] * (1.0 / WIDTH)
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for at in range(0, WIDTH, BLOCK):
            part = _input(x_at + at, other_at + at, total_at + at, column < WIDTH - at, MODE)
            part = tl.where(column < WIDTH - at, part - mean, 0.0)
            squares += part * part
        rstd = tl.rsqrt(tl.sum(squares, 1)[:, None] * (1.0 / WIDTH) + eps)
        for at in range(0, WIDTH, BLOCK):
            inside = column < WIDTH - at
            weight, bias = _parameters(weight_ptr, bias_ptr, column + at, WIDTH)
            g = tl.load(other_at + at, mask=inside, other=0.0)
            part = (_input(x_at + at, other_at + at, total_at + at, inside, MODE) - mean) * rstd
            write(y_at + at, _finish(part, weight, bias, g, offset, bias_ptr is not None, MODE), inside)
    if stats_ptr is not None:
        tl.store(stats_ptr + row, rstd, mask=live)
        if MODE == CENTRED:
            tl.store(stats_ptr + rows + row, mean, mask=live)


@triton.jit
def _normed(
    x_at: tl.tensor, stats_ptr: tl.tensor, row: tl.tensor, rows: int, mask: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    x = read(x_at, mask)
    rstd = read(stats_ptr + row, row < rows)
    if MODE == CENTRED:
        # Masked lanes are no longer zero, but they only ever multiply a masked gradient.
        x -= read(stats_ptr + rows + row, row < rows)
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
    rows: tl.int64,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The two sums over a row that its gradient needs, for rows that `backward` sees a block at a time."""
    row = tl.program_id(0).to(tl.int64)
    along = tl.zeros((BLOCK,), tl.float32)
    plain = tl.zeros((BLOCK,), tl.float32)
    for at in steps(0, WIDTH, BLOCK):
        column = at + tl.arange(0, BLOCK)
        mask = column < WIDTH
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
    rows: tl.int64,
    groups: tl.int64,
    offset: tl.float32,
    WIDTH: tl.constexpr,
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
    inside = column < WIDTH
    weight = read(weight_ptr + column, inside) + offset
    dweight = tl.zeros((ROWS, BLOCK), tl.float32)
    dbias = tl.zeros((ROWS, BLOCK), tl.float32)

    last = (rows - 1) // ROWS * ROWS
    for back in steps(group * ROWS, rows, groups * ROWS, num_stages=STAGES):
        # Last rows first: they were touched most recently, so they may still be in the L2 cache.
        row = (last - back + tl.arange(0, ROWS))[:, None]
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
                write(dgate_ptr + row * WIDTH + column, dy * ungated * slope, mask)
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
            elif MODE == CENTRED:
                along, plain = row_sums(scaled * normed, scaled)
            else:
                along = tl.sum(scaled * normed, 1)[:, None]
            dx = scaled - normed * (along * (1.0 / WIDTH))
            if MODE == CENTRED:
                dx -= plain * (1.0 / WIDTH)
            dx *= rstd
            if MODE == ADDED and other_ptr is not None:
                dx += other
            write(dx_ptr + row * WIDTH + column, dx, mask)

    if WEIGHT_GRAD:
        tl.store(partial_ptr + group * WIDTH + column, tl.sum(dweight, 0)[None, :], mask=inside)
    if BIAS_GRAD:
        tl.store(partial_ptr + (groups + group) * WIDTH + column, tl.sum(dbias, 0)[None, :], mask=inside)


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
