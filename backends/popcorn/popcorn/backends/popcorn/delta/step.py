"""One token of each sequence, for decoding. A program owns some columns of one head's state."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.delta.prepare import EPS
from popcorn.backends.popcorn.language import exp, read, write
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _vector(pointers: tl.tensor, inside: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tensor:
    x = read(pointers, inside)
    if NORMALIZE:
        x *= tl.rsqrt(tl.sum(x * x) + EPS)
    return x[:, None]


@Kernel
def step_once(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    final_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    value_heads: tl.int64,
    group: tl.int64,
    scale: tl.float32,
    NORMALIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    parts: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    place = (tl.program_id(0) // parts).to(tl.int64)
    batch, head = place // value_heads, place % value_heads
    keys, values = tl.arange(0, KEYS), tl.program_id(0) % parts * VALUES + tl.arange(0, VALUES)
    state_at = place * KEY_DIM * VALUE_DIM + (keys[:, None] * VALUE_DIM + values[None, :])
    inside = (keys[:, None] < KEY_DIM) & (values[None, :] < VALUE_DIM)
    if initial_ptr is None:
        state = tl.zeros((KEYS, VALUES), tl.float32)
    else:
        state = read(initial_ptr + state_at, inside) * exp(tl.load(g_ptr + place).to(tl.float32))
    q = _vector(q_ptr + batch * q_batch + head // group * q_head + keys, keys < KEY_DIM, NORMALIZE)
    k = _vector(k_ptr + batch * k_batch + head // group * k_head + keys, keys < KEY_DIM, NORMALIZE)
    v = read(v_ptr + batch * v_batch + head * v_head + values, values < VALUE_DIM)

    state += k * ((v - tl.sum(state * k, 0)) * tl.load(beta_ptr + place).to(tl.float32))[None, :]
    write(out_ptr + place * VALUE_DIM + values, tl.sum(state * q, 0) * scale, values < VALUE_DIM)
    if final_ptr is not None:
        tl.store(final_ptr + state_at, state, inside)
