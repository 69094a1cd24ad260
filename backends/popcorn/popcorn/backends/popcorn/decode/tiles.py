"""Launch configurations. `block` is the keys, or the input's columns, that one turn of a loop takes."""

from popcorn.backends.popcorn.configs import Tile

# By the widest head. A cache is split until each multiprocessor has `per_sm` programs.
ATTENTION = {
    64: Tile(64, warps=4, stages=3, per_sm=2),
    128: Tile(64, warps=4, stages=3, per_sm=2),
    256: Tile(32, warps=4, stages=2, per_sm=2),
}
MOST_SPLITS = 32
# By the input's rows that a program takes. `rows` are the weight's.
QKV = {
    1: Tile(2048, 4, 4, 1),
    16: Tile(256, 32, 4, 4),
    32: Tile(256, 32, 4, 4),
    64: Tile(128, 32, 4, 4),
}
GLU = {
    1: Tile(2048, 2, 4, 1),
    16: Tile(128, 64, 4, 4),
    32: Tile(128, 64, 4, 4),
    64: Tile(128, 64, 4, 4),
}
