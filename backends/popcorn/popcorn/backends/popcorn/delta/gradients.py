"""The gradients of q, k, g and beta, from each chunk's state and its gradient. A program owns one place.

The registers would not hold all the sums at once, so there are two kernels. The first hands the second its part of
the keys' gradient as two matrices, in place of `scores` and `inverse`, and its part of the gates' in their results.
A launch takes one member of each group of value heads, and adds to the dq and dk that the earlier members wrote.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.delta.chunks import (
    BETA,
    CHUNK,
    K_NORM,
    LOG_DECAY,
    Q_NORM,
    decays_between,
    dot,
    factor_at,
    read_tokens,
    rows_at,
    whole_log_decay,
    write_rows,
    write_tokens,
)
from popcorn.backends.popcorn.language import narrowed, steps
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _owned(spans_ptr: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, ...]:
    """The program's slot and head of q and k, and the slot's batch, first token and count of tokens."""
    slot, key_head = tl.program_id(0) // heads.to(tl.int32), tl.program_id(0) % heads.to(tl.int32)
    span_ptr = spans_ptr + 3 * slot
    return slot, key_head, tl.load(span_ptr), tl.load(span_ptr + 1), tl.load(span_ptr + 2).to(tl.int32)


@triton.jit
def _add_through_norm(
    first_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    member: tl.tensor,
    gradient: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    normalize: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Takes the gradient of `x * norm`, and adds that of `x` to what the earlier members wrote."""
    along = tl.where(normalize != 0, tl.sum(gradient * x, 1) * norm * norm, 0.0)
    own = narrowed((gradient - x * along[:, None]) * norm[:, None], first_ptr)
    if member > 0:
        earlier = read_tokens(first_ptr, stride, count, 0, WIDTH, BLOCK)
        write_tokens(first_ptr, stride, count, 0, narrowed(own.to(tl.float32) + earlier.to(tl.float32), first_ptr), WIDTH, BLOCK)
    else:
        write_tokens(first_ptr, stride, count, 0, own, WIDTH, BLOCK)


@Kernel
def query_gradient(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    states_ptr: tl.tensor,
    from_keys_ptr: tl.tensor,
    from_queries_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    group: tl.int64,
    member: tl.int64,
    normalize: tl.int64,
    scale: tl.float32,
    UNIT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Also all that passes between the chunk's own tokens. `dg` gets the gradient of the gates' running sum."""
    slot, key_head, batch, first, count = _owned(spans_ptr, heads)
    if count <= 0:
        return
    token, value_heads, head = batch * seq + first, heads * group, key_head * group + member
    place, out_at, out_stride = slot * value_heads + head, (token * value_heads + head) * VALUE_DIM, value_heads * VALUE_DIM
    q_ptr += (batch * q_batch + first * q_token + key_head * q_head) * UNIT
    k_ptr += (batch * k_batch + first * k_token + key_head * k_head) * UNIT
    tokens = tl.arange(0, CHUNK)
    below, gates_at = tokens[:, None] > tokens[None, :], (token + tokens) * value_heads + head

    # The gradients of q k^T and of k k^T, but for their factor beta.
    dqk, dkk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for column in steps(0, PADDED, VALUES, num_stages=STAGES):
        errors = tl.load(rows_at(errors_ptr, place * PADDED + column, VALUES, CHUNK))
        dqk = dot(read_tokens(dout_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), errors, dqk)
        dkk = dot(read_tokens(dv_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), errors, dkk)
    q = read_tokens(q_ptr, q_token * UNIT, count, 0, KEY_DIM, KEYS)
    k = read_tokens(k_ptr, k_token * UNIT, count, 0, KEY_DIM, KEYS)
    log_decay, beta = tl.load(factor_at(factors_ptr, place, LOG_DECAY)), tl.load(factor_at(factors_ptr, place, BETA))
    q_norm, k_norm = tl.load(factor_at(factors_ptr, place, Q_NORM)), tl.load(factor_at(factors_ptr, place, K_NORM))
    decays = decays_between(log_decay)
    dqk, dkk = dqk * decays * scale, tl.where(below, -dkk * decays, 0.0)
    pairs = dqk * dot(q, tl.trans(k), None) * q_norm[:, None]
    pairs = (pairs + dkk * dot(k, tl.trans(k), None) * k_norm[:, None]) * k_norm[None, :]
    tl.store(dbeta_ptr + gates_at, tl.sum(pairs, 0), tokens < count)
    dqk, dkk, pairs = dqk * beta[None, :], dkk * beta[None, :], tl.where(below, pairs * beta[None, :], 0.0)
    dlog_decay = tl.sum(pairs, 1) - tl.sum(pairs, 0)
    write_rows(from_keys_ptr, place * CHUNK, (dkk + tl.trans(dkk)) * k_norm[None, :])
    write_rows(from_queries_ptr, place * CHUNK, dqk * q_norm[:, None])
    from_keys = narrowed(dqk * k_norm[None, :], k_ptr)

    dq = tl.zeros((CHUNK, KEYS), tl.float32)
    for column in steps(0, PADDED, VALUES, num_stages=STAGES):
        state = tl.load(rows_at(states_ptr, place * PADDED + column, VALUES, KEYS))
        dq = dot(read_tokens(dout_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), state, dq)
    dq *= (tl.exp2(log_decay) * scale)[:, None]
    wide = q.to(tl.float32)
    tl.store(dg_ptr + gates_at, dlog_decay + tl.sum(dq * wide, 1) * q_norm, tokens < count)
    dq_ptr += (token * heads + key_head) * KEY_DIM
    dq = dot(from_keys, k, dq)
    _add_through_norm(dq_ptr, heads * KEY_DIM, count, member, dq, wide, q_norm, normalize, KEY_DIM, KEYS)


@Kernel
def key_gradient(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    states_ptr: tl.tensor,
    from_keys_ptr: tl.tensor,
    from_queries_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    group: tl.int64,
    member: tl.int64,
    normalize: tl.int64,
    UNIT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds what the keys read from the state and write to the next, and finishes `dg` and `dbeta`."""
    slot, key_head, batch, first, count = _owned(spans_ptr, heads)
    if count <= 0:
        return
    token, value_heads, head = batch * seq + first, heads * group, key_head * group + member
    place, out_at, out_stride = slot * value_heads + head, (token * value_heads + head) * VALUE_DIM, value_heads * VALUE_DIM
    q_ptr += (batch * q_batch + first * q_token + key_head * q_head) * UNIT
    k_ptr += (batch * k_batch + first * k_token + key_head * k_head) * UNIT

    dk_read, dk_write, dwhole = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32), 0.0
    for column in steps(0, PADDED, VALUES, num_stages=STAGES):
        state = tl.load(rows_at(states_ptr, place * PADDED + column, VALUES, KEYS))
        dstate = tl.load(rows_at(dstates_ptr, place * PADDED + column, VALUES, KEYS))
        errors = tl.load(rows_at(errors_ptr, place * PADDED + column, VALUES, CHUNK))
        dk_read = dot(read_tokens(dv_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), state, dk_read)
        dk_write = dot(tl.trans(errors), dstate, dk_write)
        dwhole += tl.sum(state.to(tl.float32) * dstate.to(tl.float32))
    k = read_tokens(k_ptr, k_token * UNIT, count, 0, KEY_DIM, KEYS)
    log_decay, whole = tl.load(factor_at(factors_ptr, place, LOG_DECAY)), whole_log_decay(factors_ptr, place)
    beta, k_norm = tl.load(factor_at(factors_ptr, place, BETA)), tl.load(factor_at(factors_ptr, place, K_NORM))
    wide = k.to(tl.float32)
    dk_read, dk_write = dk_read * tl.exp2(log_decay)[:, None], dk_write * tl.exp2(whole - log_decay)[:, None]
    dread, dwritten = tl.sum(dk_read * wide, 1) * k_norm, tl.sum(dk_write * wide, 1) * k_norm
    dk = dot(tl.load(rows_at(from_keys_ptr, place * CHUNK, CHUNK, CHUNK)), k, dk_write * beta[:, None] - dk_read)
    q = read_tokens(q_ptr, q_token * UNIT, count, 0, KEY_DIM, KEYS)
    dk = dot(tl.trans(tl.load(rows_at(from_queries_ptr, place * CHUNK, CHUNK, CHUNK))), q, dk)
    dk_ptr += (token * heads + key_head) * KEY_DIM
    _add_through_norm(dk_ptr, heads * KEY_DIM, count, member, dk, wide, k_norm, normalize, KEY_DIM, KEYS)

    # A gate decays what is read from its token on, and what was written before it.
    tokens = tl.arange(0, CHUNK)
    gates_at = (token + tokens) * value_heads + head
    dlog_decay = tl.load(dg_ptr + gates_at, tokens < count, 0.0) - dread
    dbeta = tl.load(dbeta_ptr + gates_at, tokens < count, 0.0) + dwritten
    terms = tl.where(tokens[:, None] < tokens[None, :], (dwritten * beta)[:, None], dlog_decay[:, None])
    tl.debug_barrier()
    tl.store(dg_ptr + gates_at, tl.sum(terms, 0) + dwhole * tl.exp2(whole), tokens < count)
    tl.store(dbeta_ptr + gates_at, dbeta, tokens < count)
