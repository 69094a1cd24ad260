"""The two walks along a sequence. A program owns some of one head's value features.

Everything is transposed, with those features along the rows. Then each product's left side is the result of an earlier
one and stays in registers, while its right side comes from memory and is loaded ahead.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.delta.chunks import (
    CHUNK,
    K_READS,
    K_WRITES,
    Q_READS,
    dot,
    factor_at,
    read_tokens,
    rows_at,
    sequence_span,
    whole_log_decay,
    write_tokens,
)
from popcorn.backends.popcorn.language import narrowed, steps
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _owned(value_heads: tl.tensor, VALUE_DIM: tl.constexpr, VALUES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The program's sequence, its value head, and its first feature."""
    parts: tl.constexpr = (VALUE_DIM + VALUES - 1) // VALUES
    state = (tl.program_id(0) // parts).to(tl.int64)
    return state // value_heads, state % value_heads, tl.program_id(0) % parts * VALUES


@triton.jit
def _factor(factors_ptr: tl.tensor, place: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return tl.load(factor_at(factors_ptr, place, ROW))[None, :]


@triton.jit
def _state_tile(
    state: tl.tensor,
    column: tl.tensor,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    values, keys = column + tl.arange(0, VALUES)[:, None], tl.arange(0, KEYS)[None, :]
    return state * KEY_DIM * VALUE_DIM + (keys * VALUE_DIM + values), (values < VALUE_DIM) & (keys < KEY_DIM)


@Kernel
def scan_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    final_ptr: tl.tensor,
    out_ptr: tl.tensor,
    states_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    has_initial: tl.int64,
    has_final: tl.int64,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    seq: tl.int64,
    value_heads: tl.int64,
    group: tl.int64,
    UNIT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes `out`, or else replays the walk for the backward, and writes each chunk's first state and its errors."""
    sequence, head, column = _owned(value_heads, PADDED, VALUES)
    batch, start, length, slot = sequence_span(edges_ptr, sequence, seq)
    q_ptr += (batch * q_batch + head // group * q_head) * UNIT
    k_ptr += (batch * k_batch + head // group * k_head) * UNIT
    v_ptr += (batch * v_batch + head * v_head) * UNIT
    state_at, inside = _state_tile(sequence * value_heads + head, column, KEY_DIM, KEYS, VALUE_DIM, VALUES)
    state = tl.load(initial_ptr + state_at, inside & (has_initial != 0), 0.0)

    for chunk in steps(0, (length + CHUNK - 1) // CHUNK, num_stages=STAGES):
        place, first, count = (slot + chunk) * value_heads + head, start + chunk * CHUNK, length - chunk * CHUNK
        k = read_tokens(k_ptr + first * k_token * UNIT, k_token * UNIT, count, 0, KEY_DIM, KEYS)
        v = read_tokens(v_ptr + first * v_token * UNIT, v_token * UNIT, count, column, VALUE_DIM, VALUES)
        inverse = tl.load(rows_at(inverse_ptr, place * CHUNK, CHUNK, CHUNK))

        before = narrowed(state, k_ptr)
        known = dot(before, tl.trans(k), None) * _factor(factors_ptr, place, K_READS)
        # Only what goes straight into a product is loaded ahead, so `v` has one of its own.
        errors = dot(narrowed(-known, k_ptr), tl.trans(inverse), dot(tl.trans(v), tl.trans(inverse), None))
        if out_ptr is None:
            tl.store(rows_at(states_ptr, place * PADDED + column, VALUES, KEYS), before)
            tl.store(rows_at(errors_ptr, place * PADDED + column, VALUES, CHUNK), narrowed(errors, k_ptr))
        else:
            q = read_tokens(q_ptr + first * q_token * UNIT, q_token * UNIT, count, 0, KEY_DIM, KEYS)
            scores = tl.load(rows_at(scores_ptr, place * CHUNK, CHUNK, CHUNK))
            out = dot(before, tl.trans(q), None) * _factor(factors_ptr, place, Q_READS)
            out = narrowed(dot(narrowed(errors, k_ptr), tl.trans(scores), out), k_ptr)
            out_at = ((batch * seq + first) * value_heads + head) * VALUE_DIM
            write_tokens(out_ptr + out_at, value_heads * VALUE_DIM, count, column, tl.trans(out), VALUE_DIM, VALUES)
        state *= tl.exp2(whole_log_decay(factors_ptr, place))
        state = dot(narrowed(errors * _factor(factors_ptr, place, K_WRITES), k_ptr), k, state)
    tl.store(final_ptr + state_at, state, inside & (has_final != 0))


@Kernel
def scan_reverse(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    dfinal_ptr: tl.tensor,
    dinitial_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    dstates_ptr: tl.tensor,
    has_dfinal: tl.int64,
    has_dinitial: tl.int64,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    seq: tl.int64,
    value_heads: tl.int64,
    group: tl.int64,
    UNIT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes `dv`, and the gradient of the state that each chunk leaves."""
    sequence, head, column = _owned(value_heads, PADDED, VALUES)
    batch, start, length, slot = sequence_span(edges_ptr, sequence, seq)
    q_ptr += (batch * q_batch + head // group * q_head) * UNIT
    k_ptr += (batch * k_batch + head // group * k_head) * UNIT
    state_at, inside = _state_tile(sequence * value_heads + head, column, KEY_DIM, KEYS, VALUE_DIM, VALUES)
    dstate = tl.load(dfinal_ptr + state_at, inside & (has_dfinal != 0), 0.0)

    chunks = (length + CHUNK - 1) // CHUNK
    for done in steps(0, chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        place, first, count = (slot + chunk) * value_heads + head, start + chunk * CHUNK, length - chunk * CHUNK
        out_at = ((batch * seq + first) * value_heads + head) * VALUE_DIM
        q = read_tokens(q_ptr + first * q_token * UNIT, q_token * UNIT, count, 0, KEY_DIM, KEYS)
        k = read_tokens(k_ptr + first * k_token * UNIT, k_token * UNIT, count, 0, KEY_DIM, KEYS)
        dout = tl.trans(read_tokens(dout_ptr + out_at, value_heads * VALUE_DIM, count, column, VALUE_DIM, VALUES))
        inverse = tl.load(rows_at(inverse_ptr, place * CHUNK, CHUNK, CHUNK))
        scores = tl.load(rows_at(scores_ptr, place * CHUNK, CHUNK, CHUNK))

        after = narrowed(dstate, k_ptr)
        tl.store(rows_at(dstates_ptr, place * PADDED + column, VALUES, KEYS), after)
        derrors = dot(dout, scores, dot(after, tl.trans(k), None) * _factor(factors_ptr, place, K_WRITES))
        dv = dot(narrowed(derrors, k_ptr), inverse, None)
        write_tokens(dv_ptr + out_at, value_heads * VALUE_DIM, count, column, tl.trans(narrowed(dv, k_ptr)), VALUE_DIM, VALUES)
        dstate *= tl.exp2(whole_log_decay(factors_ptr, place))
        dstate = dot(narrowed(-dv * _factor(factors_ptr, place, K_READS), k_ptr), k, dstate)
        dstate = dot(narrowed(dout.to(tl.float32) * _factor(factors_ptr, place, Q_READS), k_ptr), q, dstate)
    tl.store(dinitial_ptr + state_at, dstate, inside & (has_dinitial != 0))
