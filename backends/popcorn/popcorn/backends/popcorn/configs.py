"""Launch configurations, chosen ahead of time by `backends/popcorn/tune.py` on an H200 in bf16.

Other GPUs use the same tiles, with pipelining cut to their shared memory and warps to the threads of a block. Tables
are keyed by the widest row that a tile serves; a row wider than the last key is walked in blocks.
"""

import functools
from typing import NamedTuple

import triton

from popcorn.backends.popcorn.language import INTERPRETED


class Tile(NamedTuple):
    """A persistent kernel runs `per_sm` programs on each multiprocessor and loads `stages` tiles ahead."""

    block: int
    rows: int = 1
    warps: int = 4
    stages: int = 1
    per_sm: int = 1


def _or_coarse(tile: Tile, block: int = 2**15, rows: int = 1) -> Tile:
    """Triton's interpreter pays by the program and not by the element."""
    return Tile(block, rows) if INTERPRETED.value else tile


NORM_FORWARD = {
    128: Tile(128, 16, 4),
    256: Tile(256, 8, 2),
    512: Tile(512, 2, 2),
    1024: Tile(1024, 2, 2),
    2048: Tile(2048, 1, 2),
    3072: Tile(4096, 1, 4),
    4096: Tile(4096, 1, 4),
    6144: Tile(8192, 1, 4),
    8192: Tile(8192, 1, 8),
    16384: Tile(16384, 1, 16),
}
# A fused norm also streams a residual or a gate.
FUSED_NORM_FORWARD = {
    128: Tile(128, 16, 4),
    256: Tile(256, 4, 2),
    512: Tile(512, 2, 2),
    1024: Tile(1024, 2, 4),
    2048: Tile(2048, 1, 4),
    3072: Tile(4096, 1, 4),
    4096: Tile(4096, 1, 8),
    6144: Tile(8192, 1, 4),
    8192: Tile(8192, 1, 16),
    16384: Tile(16384, 1, 32),
}
NORM_BACKWARD = {
    128: Tile(128, 16, 8, 4, 2),
    256: Tile(256, 32, 16, 3, 1),
    512: Tile(512, 4, 4, 3, 4),
    1024: Tile(1024, 2, 4, 4, 3),
    2048: Tile(2048, 4, 8, 3, 1),
    3072: Tile(4096, 1, 8, 4, 2),
    4096: Tile(4096, 2, 8, 3, 1),
    6144: Tile(8192, 1, 8, 4, 1),
    8192: Tile(8192, 1, 8, 3, 1),
}
FUSED_NORM_BACKWARD = {
    128: Tile(128, 16, 8, 3, 2),
    256: Tile(256, 32, 16, 4, 2),
    512: Tile(512, 4, 4, 3, 3),
    1024: Tile(1024, 4, 4, 3, 2),
    2048: Tile(2048, 1, 4, 3, 2),
    3072: Tile(4096, 1, 4, 3, 2),
    4096: Tile(4096, 1, 4, 4, 1),
    6144: Tile(8192, 1, 8, 4, 1),
    8192: Tile(8192, 1, 8, 3, 1),
}
SOFTMAX = {
    128: Tile(128, 16, 4),
    256: Tile(256, 8, 4),
    512: Tile(512, 4, 4),
    1024: Tile(1024, 2, 2),
    2048: Tile(2048, 1, 2),
    3072: Tile(4096, 1, 4),
    4096: Tile(4096, 1, 8),
    6144: Tile(8192, 1, 8),
    8192: Tile(8192, 1, 16),
    16384: Tile(16384, 1, 8),
    32768: Tile(32768, 1, 32),
}
SOFTMAX_BACKWARD = {
    128: Tile(128, 16, 4),
    256: Tile(256, 4, 2),
    512: Tile(512, 4, 4),
    1024: Tile(1024, 4, 8),
    2048: Tile(2048, 4, 16),
    3072: Tile(4096, 1, 8),
    4096: Tile(4096, 2, 16),
    6144: Tile(8192, 1, 8),
    8192: Tile(8192, 1, 16),
    16384: Tile(16384, 1, 16),
    32768: Tile(32768, 1, 16),
}
WIDE_ROW = Tile(4096, 1, 8, 1, 2)
PARTIAL_SUMS = _or_coarse(Tile(16, 256, 8), 4096, 4)
GLU_FORWARD = _or_coarse(Tile(2048, warps=8))
GLU_BACKWARD = _or_coarse(Tile(1024, warps=4))
ROTARY = _or_coarse(Tile(1024, warps=2))
NORM_ROTARY = _or_coarse(Tile(1024, warps=4, per_sm=4), 2**12)
LOSS_FORWARD = Tile(4096, warps=8)
LOSS_FEW_ROWS = 512
LOSS_FORWARD_FEW_ROWS = Tile(32768, warps=32)
LOSS_BACKWARD = _or_coarse(Tile(2048, warps=4))
LOSS_IN_PLACE = Tile(16384, warps=16)
LOGPROBS = _or_coarse(Tile(2048, warps=4), 2**13)
RESCALE = _or_coarse(Tile(4096, warps=8, per_sm=16))


class AttentionTiles(NamedTuple):
    """A program owns `rows` tokens, and walks the others by `block`. `apart` gives keys and values a launch each."""

    forward: Tile
    queries: Tile
    keys: Tile
    apart: bool = False


ATTENTION = {
    64: AttentionTiles(Tile(64, 64, 4, 3), Tile(32, 64, 4, 4), Tile(64, 64, 4, 3)),
    128: AttentionTiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(32, 64, 4, 4)),
    256: AttentionTiles(Tile(64, 128, 8, 2), Tile(32, 128, 8, 3), Tile(32, 64, 8, 4)),
}
# With less shared memory than Hopper's, a shallower pipeline is not enough.
ROOMY_SHARED_BYTES = 200 * 1024
ATTENTION_IN_LITTLE_ROOM = {
    64: AttentionTiles(Tile(64, 128, 4, 3), Tile(32, 64, 4, 3), Tile(32, 64, 4, 3)),
    128: AttentionTiles(Tile(32, 128, 4, 3), Tile(32, 64, 4, 3), Tile(32, 64, 4, 3)),
    256: AttentionTiles(Tile(32, 64, 4, 2), Tile(16, 64, 4, 2), Tile(16, 64, 4, 2), apart=True),
}


@functools.cache
def attention_tiles(width: int, device: int) -> AttentionTiles:
    table = ATTENTION_IN_LITTLE_ROOM if 0 < capacity(device)[1] < ROOMY_SHARED_BYTES else ATTENTION
    return next(tiles for widest, tiles in table.items() if width <= widest)


def tile_for(table: dict[int, Tile], width: int) -> Tile:
    return next((tile for widest, tile in table.items() if width <= widest), WIDE_ROW)


# In one block, on every GPU that Triton compiles for.
MOST_THREADS = 1024


@functools.cache
def warps_that_fit(warps: int, device: int) -> int:
    """A warp has 32 threads, or 64 on AMD's data-centre GPUs."""
    if device < 0:
        return warps
    warp_size: int = triton.runtime.driver.active.utils.get_device_properties(device)["warpSize"]
    return min(warps, MOST_THREADS // warp_size)


@functools.cache
def capacity(device: int) -> tuple[int, int]:
    """A GPU's multiprocessors, and the shared memory that one block may ask for. The interpreter gets a stand-in."""
    if device < 0:
        return 2, 0
    properties = triton.runtime.driver.active.utils.get_device_properties(device)
    return properties["multiprocessor_count"], properties["max_shared_mem"]
