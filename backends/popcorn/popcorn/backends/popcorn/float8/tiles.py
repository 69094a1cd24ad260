"""The float8 kernels' launch configurations, chosen by `tests/benchmarks/float8_kernels.py --search` on an H200."""

import functools

from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.language import INTERPRETED
from popcorn.backends.popcorn.rows import covering_block

# A transposed copy's rows are padded to a multiple of this, which every tile's rows divide: they start on a cache line.
TOKEN_MULTIPLE = 128
# Triton's interpreter pays by the program and not by the element.
TRANSPOSE = Tile(512, 128) if INTERPRETED.value else Tile(128, 128, 4)
GATE_BACKWARD = Tile(512, 128) if INTERPRETED.value else Tile(64, 64, 4)
LARGEST_SCALE = Tile(16384, warps=32)
_WIDEST_BLOCK = 16384


@functools.cache
def whole_rows(width: int) -> Tile:
    """For a kernel that must see a row before it can round it. A thread holds 16 values, or more of a wide row."""
    block = min(covering_block(width), 512 if INTERPRETED.value else _WIDEST_BLOCK)
    return Tile(block, 32 if INTERPRETED.value else max(1, 2048 // block), min(max(block // 512, 4), 16))


def gradient_scales(width: int) -> Tile:
    """Its rows share what they are multiplied by."""
    return whole_rows(width) if INTERPRETED.value else Tile(min(covering_block(width), 4096), 4, 8)


def gate(width: int) -> Tile:
    """A wider row would fill a multiprocessor's registers, so it is read twice, the second time from the cache."""
    return whole_rows(width) if width <= 8192 or INTERPRETED.value else Tile(2048, 1, 8)
