"""Where a chunk's tokens lie, and the layout of the buffers that the kernels hand each other.

A chunk has a slot, and a slot has a place in each buffer for each value head. Packed sequence `s` has the slots from
`edges[s] // CHUNK + s`, so the host never reads the boundaries, and some slots stay empty.
Strides count `UNIT` elements, so that none is specialised on and loads are still wide.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import INTERPRETED, narrowed

CHUNK = tl.constexpr(64)
# A multiple of every tile of values. Buffers are padded to it, so a whole tile can lie past a head.
VALUE_UNIT = tl.constexpr(64)
# The rows of a place's factors, each with an entry for each token. Logarithms are to base 2.
LOG_DECAY, BETA, Q_NORM, K_NORM, Q_READS, K_READS, K_WRITES, FACTORS = (tl.constexpr(row) for row in range(8))


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def sequence_span(edges_ptr: tl.tensor, sequence: tl.tensor, seq: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its batch, its first token there, its length, and its first slot."""
    if edges_ptr is None:
        batch, start, length = sequence, sequence * 0, seq
        slot = sequence * ((seq + CHUNK - 1) // CHUNK)
    else:
        # Boundaries are never checked, so they are kept inside the tensors.
        batch, start = sequence * 0, tl.minimum(tl.maximum(tl.load(edges_ptr + sequence), 0), seq)
        length = tl.minimum(tl.maximum(tl.load(edges_ptr + sequence + 1), start), seq) - start
        slot = start // CHUNK + sequence
    return batch, start, length.to(tl.int32), slot


@triton.jit
def _token_tile(
    first_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = tl.arange(0, CHUNK)[:, None], column + tl.arange(0, BLOCK)[None, :]
    inside = rows < count
    if WIDTH % BLOCK or WIDTH % VALUE_UNIT.value:
        inside &= columns < WIDTH
    return first_ptr + (rows * stride.to(tl.int32) + columns), inside


@triton.jit
def read_tokens(
    first_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[CHUNK, BLOCK] of one head, with zeros past `count` tokens and past its width."""
    pointers, inside = _token_tile(first_ptr, stride, count, column, WIDTH, BLOCK)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def write_tokens(
    first_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pointers, inside = _token_tile(first_ptr, stride, count, column, WIDTH, BLOCK)
    tl.store(pointers, tile, inside)


@triton.jit
def rows_at(buffer_ptr: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to whole rows of a buffer."""
    return buffer_ptr + first_row * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def factor_at(factors_ptr: tl.tensor, place: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return factors_ptr + (place * FACTORS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def whole_log_decay(factors_ptr: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(factors_ptr + (place * FACTORS + LOG_DECAY) * CHUNK + CHUNK - 1)


@triton.jit
def decays_between(log_decay: tl.tensor) -> tl.tensor:
    """From each token to itself and to each later one, and 0 to an earlier one."""
    tokens = tl.arange(0, CHUNK)
    return tl.where(tokens[:, None] >= tokens[None, :], tl.exp2(log_decay[:, None] - log_decay[None, :]), 0.0)


@triton.jit
def write_rows(buffer_ptr: tl.tensor, first_row: tl.tensor, tile: tl.tensor) -> None:
    tl.store(rows_at(buffer_ptr, first_row, tile.shape[0], tile.shape[1]), narrowed(tile, buffer_ptr))
