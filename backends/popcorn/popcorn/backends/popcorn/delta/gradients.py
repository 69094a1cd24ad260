"""The gradients of q, k, g and beta. A program owns one slot of one head of q and k, and walks its value heads."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.delta.chunks import (
    BETA,
    CHUNK,
    K_NORM,
    K_READS,
    LOG_DECAY,
    Q_NORM,
    Q_READS,
    decays_between,
    dot,
    factor_at,
    read_tokens,
    rows_at,
    whole_log_decay,
    write_tokens,
)
from popcorn.backends.popcorn.language import narrowed, steps
from popcorn.backends.popcorn.launch import Kernel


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
) -> None:
    """Takes the gradient of `x * norm`, and adds that of `x` to what the group's earlier members wrote."""
    wide = x.to(tl.float32)
    along = tl.where(normalize != 0, tl.sum(gradient * wide, 1) * norm * norm, 0.0)
    own = (gradient - wide * along[:, None]) * norm[:, None]
    earlier = read_tokens(first_ptr, stride, tl.where(member > 0, count, 0), 0, WIDTH, x.shape[1])
    write_tokens(first_ptr, stride, count, 0, narrowed(own + earlier.to(tl.float32), first_ptr), WIDTH)


@Kernel
def chunk_gradients(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    states_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dg_ptr: tl.tensor,
    dbeta_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    group: tl.int64,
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
    """Three passes over the value features, since the registers would not hold the sums of all of them at once."""
    slot, key_head = tl.program_id(0) // heads, tl.program_id(0) % heads
    batch, first = tl.load(spans_ptr + 3 * slot), tl.load(spans_ptr + 3 * slot + 1)
    count = tl.load(spans_ptr + 3 * slot + 2).to(tl.int32)
    if count <= 0:
        return
    q_ptr += (batch * q_batch + first * q_token + key_head * q_head) * UNIT
    k_ptr += (batch * k_batch + first * k_token + key_head * k_head) * UNIT
    token, value_heads, tokens = batch * seq + first, heads * group, tl.arange(0, CHUNK)
    keys_at, out_stride = (token * heads + key_head) * KEY_DIM, value_heads * VALUE_DIM
    below = tokens[:, None] > tokens[None, :]

    for member in steps(0, group.to(tl.int32), num_stages=1):
        head = key_head * group + member
        place, out_at = slot * value_heads + head, (token * value_heads + head) * VALUE_DIM
        log_decay, beta = tl.load(factor_at(factors_ptr, place, LOG_DECAY)), tl.load(factor_at(factors_ptr, place, BETA))
        q_norm, k_norm = tl.load(factor_at(factors_ptr, place, Q_NORM)), tl.load(factor_at(factors_ptr, place, K_NORM))

        # Between the chunk's own tokens: the gradients of q k^T and of k k^T, but for their factor beta.
        dqk, dkk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for column in steps(0, PADDED, VALUES, num_stages=STAGES):
            errors = tl.load(rows_at(errors_ptr, place * PADDED + column, VALUES, CHUNK))
            dqk = dot(read_tokens(dout_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), errors, dqk)
            dkk = dot(read_tokens(dv_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), errors, dkk)
        decays = decays_between(log_decay)
        dqk, dkk = dqk * decays * scale, tl.where(below, -dkk * decays, 0.0)
        q = read_tokens(q_ptr, q_token * UNIT, count, 0, KEY_DIM, KEYS)
        k = read_tokens(k_ptr, k_token * UNIT, count, 0, KEY_DIM, KEYS)
        pairs = dqk * dot(q, tl.trans(k), None) * q_norm[:, None]
        pairs = (pairs + dkk * dot(k, tl.trans(k), None) * k_norm[:, None]) * k_norm[None, :]
        dbeta = tl.sum(pairs, 0)
        pairs = tl.where(below, pairs * beta[None, :], 0.0)
        dlog_decay = tl.sum(pairs, 1) - tl.sum(pairs, 0)
        written = (beta * k_norm)[None, :]
        q_from_k, k_from_earlier = narrowed(dqk * written, k_ptr), narrowed(dkk * written, k_ptr)
        k_from_q = narrowed(dqk * beta[None, :] * q_norm[:, None], k_ptr)
        k_from_later = narrowed(dkk * beta[None, :] * k_norm[:, None], k_ptr)

        # What the queries read from the state.
        dq = tl.zeros((CHUNK, KEYS), tl.float32)
        for column in steps(0, PADDED, VALUES, num_stages=STAGES):
            state = tl.load(rows_at(states_ptr, place * PADDED + column, VALUES, KEYS))
            dq = dot(read_tokens(dout_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), state, dq)
        dlog_decay += tl.sum(dq * q.to(tl.float32), 1) * tl.load(factor_at(factors_ptr, place, Q_READS))
        dq = dot(q_from_k, k, dq * (tl.exp2(log_decay) * scale)[:, None])
        _add_through_norm(dq_ptr + keys_at, heads * KEY_DIM, count, member, dq, q, q_norm, normalize, KEY_DIM)

        # What the keys read from the state, and what they write to the next.
        dk_read, dk_write = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
        dwhole = 0.0
        for column in steps(0, PADDED, VALUES, num_stages=STAGES):
            state = tl.load(rows_at(states_ptr, place * PADDED + column, VALUES, KEYS))
            dstate = tl.load(rows_at(dstates_ptr, place * PADDED + column, VALUES, KEYS))
            errors = tl.load(rows_at(errors_ptr, place * PADDED + column, VALUES, CHUNK))
            dk_read = dot(read_tokens(dv_ptr + out_at, out_stride, count, column, VALUE_DIM, VALUES), state, dk_read)
            dk_write = dot(tl.trans(errors), dstate, dk_write)
            dwhole += tl.sum(state.to(tl.float32) * dstate.to(tl.float32))
        whole = whole_log_decay(factors_ptr, place)
        until_end = tl.exp2(whole - log_decay)
        dlog_decay -= tl.sum(dk_read * k.to(tl.float32), 1) * tl.load(factor_at(factors_ptr, place, K_READS))
        dwritten = tl.sum(dk_write * k.to(tl.float32), 1) * until_end * k_norm
        dk = dk_write * (until_end * beta)[:, None] - dk_read * tl.exp2(log_decay)[:, None]
        dk = dot(tl.trans(k_from_later), k, dot(k_from_earlier, k, dot(tl.trans(k_from_q), q, dk)))
        _add_through_norm(dk_ptr + keys_at, heads * KEY_DIM, count, member, dk, k, k_norm, normalize, KEY_DIM)

        # A gate decays what is read from its token on, and what was written before it.
        terms = tl.where(below, (dwritten * beta)[None, :], dlog_decay[None, :])
        dg = tl.sum(terms, 1) + dwhole * tl.exp2(whole)
        gates_at = (token + tokens) * value_heads + head
        tl.store(dg_ptr + gates_at, dg, tokens < count)
        tl.store(dbeta_ptr + gates_at, dbeta + dwritten, tokens < count)
        # The next member reads dq and dk, perhaps in other threads than wrote them.
        tl.debug_barrier()
