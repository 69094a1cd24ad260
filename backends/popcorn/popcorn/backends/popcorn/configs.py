"""Launch configurations, chosen ahead of time by `backends/popcorn/tune.py` on an H100 in bf16.

Other GPUs use the same tiles, with pipelining cut to the shared memory that they have. Tables are keyed by the
power of two that covers a row; a row wider than the last key is walked in blocks.
"""

import functools
from typing import NamedTuple

import torch

from popcorn.backends.popcorn.language import INTERPRETED
from popcorn.backends.popcorn.rows import covering_block


class Tile(NamedTuple):
    """A persistent kernel runs `per_sm` programs on each multiprocessor and loads `stages` tiles ahead."""

    block: int
    rows: int = 1
    warps: int = 4
    stages: int = 1
    per_sm: int = 1


def _by_block(*tiles: Tile) -> dict[int, Tile]:
    return {tile.block: tile for tile in tiles}


def _or_coarse(tile: Tile, block: int = 2**15, rows: int = 1) -> Tile:
    """Triton's interpreter pays by the program and not by the element."""
    return Tile(block, rows) if INTERPRETED.value else tile


NORM_FORWARD = _by_block(
    Tile(128, 16, 4),
    Tile(256, 8, 4),
    Tile(512, 4, 4),
    Tile(1024, 2, 4),
    Tile(2048, 1, 4),
    Tile(4096, 1, 8),
    Tile(8192, 1, 16),
    Tile(16384, 1, 16),
)
NORM_BACKWARD = _by_block(
    Tile(128, 16, 4, 3, 4),
    Tile(256, 8, 4, 3, 4),
    Tile(512, 4, 4, 3, 4),
    Tile(1024, 2, 4, 3, 4),
    Tile(2048, 1, 4, 3, 4),
    Tile(4096, 1, 8, 3, 2),
    Tile(8192, 1, 16, 3, 1),
)
# The backward of a norm with a residual or a gate streams a third tensor.
FUSED_NORM_BACKWARD = dict(NORM_BACKWARD)
SOFTMAX = _by_block(
    Tile(128, 16, 4),
    Tile(256, 8, 4),
    Tile(512, 4, 4),
    Tile(1024, 2, 4),
    Tile(2048, 1, 4),
    Tile(4096, 1, 8),
    Tile(8192, 1, 16),
    Tile(16384, 1, 16),
    Tile(32768, 1, 32),
)
SOFTMAX_BACKWARD = dict(SOFTMAX)
WIDE_ROW = Tile(4096, 1, 8, 1, 2)
PARTIAL_SUMS = _or_coarse(Tile(32, 128, 8), 4096, 4)
GLU_FORWARD = _or_coarse(Tile(1024, warps=4))
GLU_BACKWARD = _or_coarse(Tile(1024, warps=4))
ROTARY = Tile(1024, warps=4)
LOSS_FORWARD = Tile(4096, warps=8)
LOSS_FEW_ROWS = 512
LOSS_FORWARD_FEW_ROWS = Tile(32768, warps=32)
LOSS_BACKWARD = _or_coarse(Tile(4096, warps=8))
LOSS_IN_PLACE = Tile(16384, warps=32)
RESCALE = _or_coarse(Tile(4096, warps=8, per_sm=16))


def tile_for(table: dict[int, Tile], width: int) -> Tile:
    return table.get(max(covering_block(width), 128), WIDE_ROW)


@functools.cache
def capacity(device: int) -> tuple[int, int]:
    """A GPU's multiprocessors and the shared memory of each. The interpreter gets a small stand-in."""
    if device < 0:
        return 2, 0
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, getattr(properties, "shared_memory_per_multiprocessor", 0)
