"""Launch configurations, measured on an H200 in bf16, but for the widest heads'.

`block` is the keys, or the input's columns, that one turn of a loop takes.
"""

from popcorn.backends.popcorn.configs import Tile, capacity

# By the widest head. A cache is split until each multiprocessor has `per_sm` programs.
ATTENTION = {
    64: Tile(64, warps=4, stages=3, per_sm=4),
    128: Tile(64, warps=4, stages=3, per_sm=2),
    256: Tile(32, warps=4, stages=2, per_sm=2),
}
MOST_SPLITS = 32
# By the input's rows that a program takes. `rows` are the weight's.
QKV = {
    1: Tile(2048, 2, 8, 1),
    16: Tile(256, 64, 4, 4),
    32: Tile(128, 64, 4, 6),
    64: Tile(128, 64, 4, 4),
}
GLU = {
    1: Tile(1024, 2, 4, 1),
    16: Tile(128, 64, 4, 4),
    32: Tile(128, 64, 4, 4),
    64: Tile(128, 64, 4, 4),
}


def block_that_fits(tile: Tile, rows: int, device: int) -> int:
    """Each stage keeps a block of so many `rows`, of two bytes a value, in shared memory."""
    block, shared = tile.block, capacity(device)[1]
    while 0 < shared < 2 * tile.stages * rows * block and block > 16:
        block //= 2
    return block
