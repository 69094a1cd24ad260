"""One kernel for both rotary ops, forward and backward. A program rotates a block of one token's heads."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import read, write
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _rotate_heads(
    x_at: tl.tensor,
    y_at: tl.tensor,
    x_head: int,
    y_head: int,
    start: tl.tensor,
    cos_first: tl.tensor,
    cos_second: tl.tensor,
    sin_first: tl.tensor,
    sin_second: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = (start + tl.arange(0, ROWS))[:, None]
    live = head < HEADS
    source = x_at + head.to(tl.int64) * x_head
    target = y_at + head.to(tl.int64) * y_head
    if INTERLEAVED:
        column = tl.arange(0, 2 * BLOCK)[None, :]
        mask = live & (column < 2 * HALF)
        first, second = tl.split(tl.reshape(read(source + column, mask), (ROWS, BLOCK, 2)))
    else:
        column = tl.arange(0, BLOCK)[None, :]
        mask = live & (column < HALF)
        first = read(source + column, mask)
        second = read(source + HALF + column, mask)
    new_first = first * cos_first - second * sin_first
    new_second = second * cos_second + first * sin_second
    if INTERLEAVED:
        write(target + column, tl.reshape(tl.join(new_first, new_second), (ROWS, 2 * BLOCK)), mask)
    else:
        write(target + column, new_first, mask)
        write(target + HALF + column, new_second, mask)
    for rest in range(2 * HALF, DIM, 128):
        kept = rest + tl.arange(0, 128)[None, :]
        tl.store(target + kept, tl.load(source + kept, mask=live & (kept < DIM)), mask=live & (kept < DIM))


@Kernel
def rotate(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    new_q_ptr: tl.tensor,
    new_k_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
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
    seq: tl.int64,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    DOUBLED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    Q_ROWS: tl.constexpr,
    K_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The integers before `seq` are strides. A DOUBLED table has its own columns for the second of each pair."""
    Q_BLOCKS: tl.constexpr = (Q_HEADS + Q_ROWS - 1) // Q_ROWS
    BLOCKS: tl.constexpr = Q_BLOCKS + (K_HEADS + K_ROWS - 1) // K_ROWS
    token, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    batch = (token // seq.to(tl.int32)).to(tl.int64)
    position = (token % seq.to(tl.int32)).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    angle = batch * table_batch + position * (2 * HALF if DOUBLED else HALF) + column
    cos_first = read(cos_ptr + angle, column < HALF)
    sin_first = read(sin_ptr + angle, column < HALF)
    cos_second = cos_first
    sin_second = sin_first
    if DOUBLED:
        cos_second = read(cos_ptr + angle + HALF, column < HALF)
        sin_second = read(sin_ptr + angle + HALF, column < HALF)
    if BACKWARD:
        # The transpose of each pair's 2x2 matrix.
        sin_first, sin_second = -sin_second, -sin_first

    if block < Q_BLOCKS:
        _rotate_heads(
            q_ptr + batch * q_batch + position * q_seq, new_q_ptr + batch * new_q_batch + position * new_q_seq,
            q_head, new_q_head, block * Q_ROWS, cos_first, cos_second, sin_first, sin_second,
            Q_HEADS, DIM, HALF, INTERLEAVED, Q_ROWS, BLOCK,
        )  # fmt: skip
    elif k_ptr is not None:
        _rotate_heads(
            k_ptr + batch * k_batch + position * k_seq, new_k_ptr + batch * new_k_batch + position * new_k_seq,
            k_head, new_k_head, (block - Q_BLOCKS) * K_ROWS, cos_first, cos_second, sin_first, sin_second,
            K_HEADS, DIM, HALF, INTERLEAVED, K_ROWS, BLOCK,
        )  # fmt: skip
