"""Products of sorted rows with their experts' weights. With `tokens`, a row is read from its token.

A weight is [width, depth] in memory, or under TRANSPOSED [depth, width].
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import INTERPRETED, narrowed, read, steps, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.routed.gate_kernels import paired_columns, table_entry, write_gradients, write_hidden


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED or left.dtype == tl.float32:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def _source(tokens_ptr: tl.tensor, row: tl.tensor, own: tl.tensor) -> tl.tensor:
    if tokens_ptr is not None:
        row = tl.load(tokens_ptr + row, own, 0)
    return row.to(tl.int64)


@triton.jit
def _times(
    rows_ptr: tl.tensor,
    source: tl.tensor,
    own: tl.tensor,
    weight_ptr: tl.tensor,
    column: tl.tensor,
    present: tl.tensor,
    depth: int,
    width: int,
    TRANSPOSED: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    step = tl.arange(0, STEP)
    left = rows_ptr + source * depth + step[None, :]
    right = weight_ptr + (step[:, None] * width + column if TRANSPOSED else column * depth + step[:, None])
    total = tl.zeros((source.shape[0], column.shape[1]), tl.float32)
    for at in steps(0, depth, STEP, num_stages=STAGES):
        inside = step < depth - at
        rows = tl.load(left + at, own & inside[None, :], 0.0)
        total = _dot(rows, tl.load(right + (at * width if TRANSPOSED else at), inside[:, None] & present, 0.0), total)
    return total


@Kernel
def gated(
    x_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    table_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    depth: int,
    features: int,
    linear: tl.float32,
    cubic: tl.float32,
    offset: tl.float32,
    before: tl.float32,
    after: tl.float32,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first projection and its gate. A tile holds each of its gates' ups."""
    expert, first, end, block = table_entry(table_ptr, features, WIDTH // 2)
    if first < end:
        row = (first + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
        own, width = row < end, 2 * features
        column, present = paired_columns(block, features, WIDTH // 2, INTERLEAVED)
        column, present = column[None, :], present[None, :]
        total = _times(
            x_ptr, _source(tokens_ptr, row, own), own, weight_ptr + expert * width * depth, column, present,
            depth, width, TRANSPOSED, STEP, STAGES,
        )  # fmt: skip
        if bias_ptr is not None:
            total += read(bias_ptr + expert * width + column, present)
        # The backward sees these rounded, and must agree on which are clamped.
        pairs = narrowed(total, hidden_ptr)
        if projected_ptr is not None:
            tl.store(projected_ptr + row * width + column, pairs, own & present)
        curve = (linear, cubic, offset, before, after)
        write_hidden(pairs, shares_ptr, hidden_ptr, row, own, block, features, curve, CLAMPED, INTERLEAVED)


@Kernel
def plain(
    rows_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    table_ptr: tl.tensor,
    result_ptr: tl.tensor,
    depth: int,
    width: int,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    expert, first, end, block = table_entry(table_ptr, width, WIDTH)
    if first < end:
        row = (first + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
        own, column = row < end, block * WIDTH + tl.arange(0, WIDTH)[None, :]
        total = _times(
            rows_ptr, _source(tokens_ptr, row, own), own, weight_ptr + expert * width * depth, column, column < width,
            depth, width, TRANSPOSED, STEP, STAGES,
        )  # fmt: skip
        write(result_ptr + row * width + column, total, own & (column < width))


@Kernel
def ungated(
    upstream_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    table_ptr: tl.tensor,
    of_hidden_ptr: tl.tensor,
    of_projected_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    depth: int,
    features: int,
    linear: tl.float32,
    cubic: tl.float32,
    offset: tl.float32,
    before: tl.float32,
    after: tl.float32,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SLICE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Back through the second projection and the gate."""
    expert, first, end, block = table_entry(table_ptr, features, WIDTH)
    if first < end:
        row = (first + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
        own, column = row < end, block * WIDTH + tl.arange(0, WIDTH)[None, :]
        total = _times(
            upstream_ptr, _source(tokens_ptr, row, own), own, weight_ptr + expert * features * depth,
            column, column < features, depth, features, TRANSPOSED, STEP, STAGES,
        )  # fmt: skip
        # The gate's gradient for a whole tile would spill its registers, so it comes back from the cache in slices.
        write(of_hidden_ptr + row * features + column, total, own & (column < features))
        tl.debug_barrier()
        for at in steps(first, tl.minimum(end, first + HEIGHT), SLICE, num_stages=3):
            some = (at + tl.arange(0, SLICE)[:, None]).to(tl.int64)
            write_gradients(
                of_hidden_ptr, projected_ptr, shares_ptr, of_projected_ptr, hidden_ptr, partial_ptr, some, some < end,
                block, features, (linear, cubic, offset, before, after), CLAMPED, INTERLEAVED, WIDTH,
            )  # fmt: skip


@Kernel
def outer(
    left_ptr: tl.tensor,
    left_tokens_ptr: tl.tensor,
    right_ptr: tl.tensor,
    right_tokens_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    result_ptr: tl.tensor,
    height: int,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each expert's `left.T @ right`. One program sums all of a tile's rows, so an empty expert gets zeros."""
    across, down = (width + WIDTH - 1) // WIDTH, (height + HEIGHT - 1) // HEIGHT
    program = tl.program_id(0)
    expert = (program // (across * down)).to(tl.int64)
    feature = program // across % down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = program % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    end = tl.load(edges_ptr + expert + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for at in steps(tl.load(edges_ptr + expert), end, STEP, num_stages=STAGES):
        row = at + tl.arange(0, STEP)
        own = row < end
        left = left_ptr + _source(left_tokens_ptr, row, own)[None, :] * height + feature
        right = right_ptr + _source(right_tokens_ptr, row, own)[:, None] * width + column
        left = tl.load(left, own[None, :] & (feature < height), 0.0)
        total = _dot(left, tl.load(right, own[:, None] & (column < width), 0.0), total)
    write(result_ptr + (expert * height + feature) * width + column, total, (feature < height) & (column < width))
