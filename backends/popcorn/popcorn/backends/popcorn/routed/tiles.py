"""The grouped products' tiles."""

from typing import NamedTuple

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.language import INTERPRETED


class Tile(NamedTuple):
    """A program computes `height` by `width` results, and sums over their depth by `step`."""

    height: int
    width: int
    step: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    """The first three share one table of tiles of rows, so they have one height."""

    gated: Tile
    plain: Tile
    ungated: Tile
    outer: Tile


ROOMY = Tiles(Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 3), Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 3))
IN_LITTLE_ROOM = Tiles(*[Tile(128, 128, 32, 8, 4)] * 4)
# Decoding only streams the weights, which takes many programs.
FEW_ROWS = Tiles(*[Tile(16, 64, 128, 4, 4)] * 4)
MOST_FEW_ROWS = 16
# For float32, and for widths that leave rows unaligned. Large tiles would spill their registers.
MODEST = Tiles(*[Tile(64, 64, 32, 8, 2)] * 4)
if INTERPRETED.value:
    ROOMY = FEW_ROWS = MODEST = Tiles(*[Tile(32, 128, 128, 4, 1)] * 4)

# How many of a tile's rows go back through the gate at a time.
SLICE = 16
# The kernels around the products: a program's height, width and warps.
SORTING = (1, 4096, 16)
SPREADING = (8, 256, 4)
COMBINING = (1, 1024, 4)
SHARE_SUMS = (64, 16, 4)
BIAS_SUMS = (128, 64, 8)
GATING = (8, 256, 4)


def tiles_for(device: int, regular: bool, few: bool) -> Tiles:
    if not regular:
        return MODEST
    if few:
        return FEW_ROWS
    return IN_LITTLE_ROOM if 0 < configs.capacity(device)[1] < configs.ROOMY_SHARED_BYTES else ROOMY
