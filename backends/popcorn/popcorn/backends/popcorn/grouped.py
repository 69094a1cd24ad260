"""Matrix products in which each group of consecutive rows has a weight of its own.

The groups' ends stay on the GPU, so a grid covers the most tiles that they could need.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.backends.popcorn.configs import capacity
from popcorn.backends.popcorn.language import INTERPRETED, steps, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.rows import covering_block

# A tile's width, the bytes that each step of its loop reads from a row, and the steps that are in flight.
WIDTH, STEP_BYTES, STAGES = 128, 128, 3


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32:
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        total = tl.dot(left, right, total)
    return total


@Kernel
def product(
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    result_ptr: tl.tensor,
    groups: int,
    inner: int,
    width: int,
    TRANSPOSED: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A weight is [inner, width] in memory, or under TRANSPOSED [width, inner]."""
    across = (width + WIDTH - 1) // WIDTH
    tile = tl.program_id(0) // across
    each = tl.arange(0, GROUPS)
    sizes = tl.load(edges_ptr + each + 1, each < groups, 0) - tl.load(edges_ptr + each, each < groups, 0)
    tiles = (sizes + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    group = tl.sum(earlier.to(tl.int64))
    if group < groups:
        first = tl.load(edges_ptr + group) + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
        row = (first + tl.arange(0, ROWS))[:, None]
        own = row < tl.load(edges_ptr + group + 1)
        column = (tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH))[None, :]
        weight = weights_ptr + group * inner * width
        total = tl.zeros((ROWS, WIDTH), tl.float32)
        for at in steps(0, inner, STEP, num_stages=STAGES):
            step = at + tl.arange(0, STEP)
            left = tl.load(rows_ptr + row * inner + step[None, :], own & (step[None, :] < inner), 0.0)
            place = column * inner + step[:, None] if TRANSPOSED else step[:, None] * width + column
            total = _dot(left, tl.load(weight + place, (step[:, None] < inner) & (column < width), 0.0), total)
        write(result_ptr + row * width + column, total, own & (column < width))


@Kernel
def weight_gradient(
    rows_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    result_ptr: tl.tensor,
    inner: int,
    width: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One program sums a tile over all of a group's rows, so the order is fixed and an empty group gets zeros."""
    across, down = (width + WIDTH - 1) // WIDTH, (inner + HEIGHT - 1) // HEIGHT
    program = tl.program_id(0)
    group = (program // (across * down)).to(tl.int64)
    feature = (program // across % down * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    column = (program % across * WIDTH + tl.arange(0, WIDTH))[None, :]
    end = tl.load(edges_ptr + group + 1)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for at in steps(tl.load(edges_ptr + group), end, STEP, num_stages=STAGES):
        row = at + tl.arange(0, STEP).to(tl.int64)
        left = tl.load(rows_ptr + row[None, :] * inner + feature, (row[None, :] < end) & (feature < inner), 0.0)
        right = tl.load(upstream_ptr + row[:, None] * width + column, (row[:, None] < end) & (column < width), 0.0)
        total = _dot(left, right, total)
    write(result_ptr + (group * inner + feature) * width + column, total, (feature < inner) & (column < width))


class Groups:
    """Group `g` holds the rows from `edges[g]` to `edges[g + 1]`."""

    def __init__(self, edges: Tensor) -> None:
        self.edges, self.count = edges, len(edges) - 1

    def times(self, rows: Tensor, weights: Tensor) -> Tensor:
        """`rows` is contiguous, and `weights` is [groups, inner, width]."""
        (count, inner), width = rows.shape, weights.shape[2]
        transposed = weights.mT.is_contiguous()
        tile = 128 if self._are_large(rows) else 64 if count > 16 * self.count else 16
        across = self._tile_width(rows)
        result = rows.new_empty(count, width)
        product.launch(
            (count // tile + min(self.count, count)) * -(-width // across), 8 if tile == 128 else 4,
            rows, weights if transposed else weights.contiguous(), self.edges, result,
            self.count, inner, width, transposed, covering_block(self.count), tile, across, _step(rows.dtype), STAGES,
        )  # fmt: skip
        return result

    def outer(self, rows: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
        """Each group's `rows.T @ upstream`, rounded once, to `dtype`."""
        inner, width = rows.shape[1], upstream.shape[1]
        result = rows.new_empty(self.count, inner, width, dtype=dtype)
        across = self._tile_width(rows)
        weight_gradient.launch(
            self.count * -(-inner // WIDTH) * -(-width // across), 8,
            rows, upstream, self.edges, result, inner, width, WIDTH, across, _step(rows.dtype), STAGES,
        )  # fmt: skip
        return result

    def _are_large(self, rows: Tensor) -> bool:
        return len(rows) > 128 * self.count

    def _tile_width(self, rows: Tensor) -> int:
        """Tensor cores run faster on a tile twice as wide, if its pipeline fits in shared memory."""
        wanted = self._are_large(rows) and rows.itemsize == 2
        return 2 * WIDTH if wanted and capacity(rows.get_device())[1] > STAGES * 3 * WIDTH * STEP_BYTES else WIDTH


def _step(dtype: torch.dtype) -> int:
    return STEP_BYTES // dtype.itemsize
