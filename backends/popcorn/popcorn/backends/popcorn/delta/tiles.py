"""How each kernel is cut up. These are fixed, so that a first call compiles each kernel once."""

from typing import NamedTuple


class Tile(NamedTuple):
    """`values` is how many of a head's value features are worked on at once."""

    values: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    replay: Tile
    reverse: Tile
    queries: Tile
    keys: Tile


PREPARE_WARPS = 4
STEP = Tile(32, 4, 1)
# A multiple of every tile's `values`, to which the buffers between kernels are padded.
VALUE_UNIT = 64
# By the keys' width, rounded up. Hopper's matrix instructions take 64 rows, so no narrower tile is used.
TILES = {
    64: Tiles(Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 1), Tile(32, 4, 2)),
    128: Tiles(Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 1), Tile(32, 4, 2)),
    256: Tiles(Tile(64, 8, 2), Tile(64, 8, 2), Tile(64, 8, 2), Tile(32, 8, 1), Tile(32, 8, 1)),
}
