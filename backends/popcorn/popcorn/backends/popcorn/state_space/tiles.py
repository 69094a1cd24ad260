"""Launch configurations of the convolution and the scan."""

import functools
from typing import NamedTuple

import triton

from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.language import INTERPRETED

# A program walks `rows` tokens of `block` channels, and loads `stages` tokens at a time.
CONVOLUTION_FORWARD = Tile(256, 128, 2, 8)
CONVOLUTION_BACKWARD = Tile(256, 64, 2, 4)
if INTERPRETED.value:
    # It pays by the program and by the token, and not by the channel.
    CONVOLUTION_FORWARD = CONVOLUTION_BACKWARD = Tile(256, 8, 1, 2)

DECAY_HEADS = 16
STEP = Tile(16, warps=4)


class ScanTiles(NamedTuple):
    """`block` cuts a head's width in `forward`, and the state's in the rest."""

    chunk: int
    forward: Tile
    states: Tile
    heads: Tile
    groups: Tile


SCAN = ScanTiles(64, Tile(32, 1, 4, 2), Tile(64, 1, 4, 3), Tile(64, 1, 4, 3), Tile(64, 1, 4, 3))


@functools.cache
def float32_products(device: int) -> str:
    """NVIDIA's tensor cores reach float32's precision in three passes. AMD's multiply it as it is."""
    return "tf32x3" if device >= 0 and triton.runtime.driver.active.get_current_target().backend == "cuda" else "ieee"


def scan_tiles(head_block: int, state_block: int, bfloat16: bool) -> ScanTiles:
    if not bfloat16:
        # Products take float32 operands, which need twice the room.
        return ScanTiles(32, *[Tile(32, warps=8)] * 4)
    forward = SCAN.forward if state_block <= 128 else Tile(32, stages=2)
    return SCAN._replace(forward=forward, heads=SCAN.heads if head_block <= 64 else Tile(64, warps=8, stages=2))
