"""How each kernel is cut up. These are fixed, so that a first call compiles each kernel once."""

import functools
from typing import NamedTuple

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.delta import chunks
from popcorn.backends.popcorn.delta.chunks import CHUNK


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
VALUE_UNIT: int = chunks.VALUE_UNIT.value
# By the keys' width, rounded up. With one stage, each fits every card.
TILES = {
    64: Tiles(Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 1), Tile(32, 4, 2)),
    128: Tiles(Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 3), Tile(64, 4, 2), Tile(32, 4, 2)),
    256: Tiles(Tile(64, 8, 2), Tile(64, 8, 2), Tile(16, 4, 2), Tile(32, 8, 1), Tile(32, 8, 1)),
}


@functools.cache
def tiles_for(keys: int, device: int) -> Tiles:
    """With the scans' pipelines cut to the shared memory that the state leaves.

    Each stage after the first holds a chunk of q, of k and of values, and two matrices, in 2 bytes an element.
    """
    state_bytes, stage_bytes = 2 * VALUE_UNIT * keys, 2 * CHUNK.value * (2 * keys + VALUE_UNIT + 2 * CHUNK.value)
    most = 1 + max(0, configs.capacity(device)[1] - state_bytes) // stage_bytes
    *scans, queries, keys_tile = TILES[keys]
    return Tiles._make([*(tile._replace(stages=min(tile.stages, most)) for tile in scans), queries, keys_tile])
