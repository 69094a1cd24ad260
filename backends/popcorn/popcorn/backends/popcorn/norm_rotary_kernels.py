"""The norm of each head with its rotation, in one pass. A row is one head of one token, in two halves."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import read, steps, write
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _rows(
    tile: tl.tensor, tokens: tl.tensor, seq: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each row's number, batch, head and position, and whether it exists."""
    row = (tile.to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    token = (row // HEADS).to(tl.int32)
    batch, position = token // seq.to(tl.int32), token % seq.to(tl.int32)
    return row, batch.to(tl.int64), row % HEADS, position.to(tl.int64), token < tokens


@triton.jit
def _halves(start: tl.tensor, live: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    column = tl.arange(0, BLOCK)[None, :]
    mask = (column < HALF) & live
    return read(start + column, mask), read(start + HALF + column, mask)


@triton.jit
def _write_halves(
    start: tl.tensor, first: tl.tensor, second: tl.tensor, live: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    write(start + column, first, (column < HALF) & live)
    write(start + HALF + column, second, (column < HALF) & live)


@triton.jit
def _inverse_rms(first: tl.tensor, second: tl.tensor, live: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    squares = tl.sum(first * first + second * second, 1)[:, None]
    return tl.where(live, tl.rsqrt(squares / (2 * HALF) + eps), 0.0)


@triton.jit
def _forward_tile(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    strides: tl.tuple,
    shared: tl.tuple,
    tile: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cos_ptr, sin_ptr, table_batch, tokens, seq, eps, offset = shared
    row, batch, head, position, live = _rows(tile, tokens, seq, HEADS, ROWS)
    x1, x2 = _halves(x_ptr + batch * strides[0] + head * strides[1] + position * strides[2], live, HALF, BLOCK)
    angles = batch * table_batch + position * (2 * HALF)
    cos1, cos2 = _halves(cos_ptr + angles, live, HALF, BLOCK)
    sin1, sin2 = _halves(sin_ptr + angles, live, HALF, BLOCK)
    w1, w2 = _halves(weight_ptr, True, HALF, BLOCK)
    inverse = _inverse_rms(x1, x2, live, eps, HALF)
    n1, n2 = x1 * inverse * (w1 + offset), x2 * inverse * (w2 + offset)
    _write_halves(y_ptr + row * (2 * HALF), n1 * cos1 - n2 * sin1, n2 * cos2 + n1 * sin2, live, HALF, BLOCK)


@Kernel
def forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    new_q_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    q_batch: int,
    q_head: int,
    q_seq: int,
    k_batch: int,
    k_head: int,
    k_seq: int,
    table_batch: int,
    tokens: tl.int64,
    seq: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The integers before `tokens` are strides. The results are dense, with a token's heads together."""
    shared = (cos_ptr, sin_ptr, table_batch, tokens, seq, eps, offset)
    tile, q_tiles = tl.program_id(0), (tokens * Q_HEADS + ROWS - 1) // ROWS
    if tile < q_tiles:
        _forward_tile(
            q_ptr, q_weight_ptr, new_q_ptr, (q_batch, q_head, q_seq), shared, tile, Q_HEADS, HALF, ROWS, BLOCK
        )
    else:
        _forward_tile(
            k_ptr, k_weight_ptr, new_k_ptr, (k_batch, k_head, k_seq), shared, tile - q_tiles, K_HEADS, HALF, ROWS, BLOCK
        )


@triton.jit
def _backward_share(
    pointers: tl.tuple,
    strides: tl.tuple,
    shared: tl.tuple,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    x_ptr, weight_ptr, dy_ptr, dx_ptr, partial_ptr = pointers
    cos_ptr, sin_ptr, table_batch, tokens, seq, eps, offset = shared
    w1, w2 = _halves(weight_ptr, True, HALF, BLOCK)
    dw1, dw2 = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in steps(tl.program_id(0).to(tl.int64), (tokens * HEADS + ROWS - 1) // ROWS, tl.num_programs(0)):
        row, batch, head, position, live = _rows(tl.cast(tile, tl.int64), tokens, seq, HEADS, ROWS)
        x1, x2 = _halves(x_ptr + batch * strides[0] + head * strides[1] + position * strides[2], live, HALF, BLOCK)
        dy1, dy2 = _halves(dy_ptr + batch * strides[3] + head * strides[4] + position * strides[5], live, HALF, BLOCK)
        angles = batch * table_batch + position * (2 * HALF)
        cos1, cos2 = _halves(cos_ptr + angles, live, HALF, BLOCK)
        sin1, sin2 = _halves(sin_ptr + angles, live, HALF, BLOCK)
        inverse = _inverse_rms(x1, x2, live, eps, HALF)
        unit1, unit2 = x1 * inverse, x2 * inverse
        dn1, dn2 = dy1 * cos1 + dy2 * sin2, dy2 * cos2 - dy1 * sin1
        dw1, dw2 = dw1 + dn1 * unit1, dw2 + dn2 * unit2
        du1, du2 = dn1 * (w1 + offset), dn2 * (w2 + offset)
        along = tl.sum(du1 * unit1 + du2 * unit2, 1)[:, None] / (2 * HALF)
        dx1, dx2 = inverse * (du1 - unit1 * along), inverse * (du2 - unit2 * along)
        _write_halves(dx_ptr + row * (2 * HALF), dx1, dx2, live, HALF, BLOCK)
    share = partial_ptr + tl.program_id(0) * (2 * HALF)
    _write_halves(share, tl.sum(dw1, 0)[None, :], tl.sum(dw2, 0)[None, :], True, HALF, BLOCK)


@Kernel
def backward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    new_q_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    q_batch: int,
    q_head: int,
    q_seq: int,
    k_batch: int,
    k_head: int,
    k_seq: int,
    new_q_batch: int,
    new_q_head: int,
    new_q_seq: int,
    new_k_batch: int,
    new_k_head: int,
    new_k_seq: int,
    table_batch: int,
    tokens: tl.int64,
    seq: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`new_q` and `new_k` are the results' gradients. `partial` gets each program's share of the weights'."""
    shared = (cos_ptr, sin_ptr, table_batch, tokens, seq, eps, offset)
    q_strides = (q_batch, q_head, q_seq, new_q_batch, new_q_head, new_q_seq)
    k_strides = (k_batch, k_head, k_seq, new_k_batch, new_k_head, new_k_seq)
    k_partial = partial_ptr + tl.num_programs(0) * (2 * HALF)
    _backward_share(
        (q_ptr, q_weight_ptr, new_q_ptr, dq_ptr, partial_ptr), q_strides, shared, Q_HEADS, HALF, ROWS, BLOCK
    )
    _backward_share((k_ptr, k_weight_ptr, new_k_ptr, dk_ptr, k_partial), k_strides, shared, K_HEADS, HALF, ROWS, BLOCK)
