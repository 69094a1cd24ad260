"""What each chunk needs that does not depend on the state. A program owns one value head of one slot."""

import triton
import triton.language as tl

from popcorn.backends.popcorn.delta.chunks import (
    BETA,
    CHUNK,
    K_NORM,
    K_READS,
    K_WRITES,
    LOG_DECAY,
    Q_NORM,
    Q_READS,
    decays_between,
    dot,
    factor_at,
    read_tokens,
    write_rows,
)
from popcorn.backends.popcorn.flash_kernels import _locate
from popcorn.backends.popcorn.language import LOG2_E, read
from popcorn.backends.popcorn.launch import Kernel
from popcorn.kernels.linear_attention._grouped import NORM_EPS

EPS = tl.constexpr(NORM_EPS)
# Such a gate forgets everything already. A lower one would swamp the others in a running sum.
LOWEST_GATE = tl.constexpr(-50.0)


@triton.jit
def _norm_factor(x: tl.tensor, normalize: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.where(normalize != 0, tl.rsqrt(tl.sum(wide * wide, 1) + EPS), 1.0)


@triton.jit
def _inverse(matrix: tl.tensor) -> tl.tensor:
    """Of the identity plus what `matrix` has below its diagonal, from diagonal blocks that double in size.

    That is as stable as substitution, unlike a series of powers. The entries are at most about 1, so float16 serves.
    """
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # Its highest bit is the size of the largest blocks that hold an entry's row and column apart.
    apart = rows ^ columns
    negated = tl.where(rows > columns, -matrix, 0.0)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, negated, 0.0))
    below = negated.to(tl.float16)
    for level in tl.static_range(1, 6):
        blocks = inverse.to(tl.float16)
        joining = tl.where(apart >> level == 1, dot(blocks, below, None), 0.0)
        inverse = dot(joining.to(tl.float16), blocks, inverse)
    return inverse


@Kernel
def prepare_chunks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    value_heads: tl.int64,
    group: tl.int64,
    normalize: tl.int64,
    scale: tl.float32,
    UNIT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`spans` gets each slot's batch, first token and count of tokens."""
    place = tl.program_id(0).to(tl.int64)
    slot, head = tl.program_id(0) // value_heads.to(tl.int32), tl.program_id(0) % value_heads.to(tl.int32)
    batch, start, row, length, _ = _locate(edges_ptr, slot, sequences, seq, seq, CHUNK, False)
    first, count = start + row, tl.minimum(length - row, CHUNK).to(tl.int32)
    if head == 0:
        tl.store(spans_ptr + 3 * slot, batch)
        tl.store(spans_ptr + 3 * slot + 1, first)
        tl.store(spans_ptr + 3 * slot + 2, count)
    if count <= 0:
        return

    tokens = tl.arange(0, CHUNK)
    gates_at = (batch * seq + first + tokens) * value_heads + head
    g, beta = read(g_ptr + gates_at, tokens < count), read(beta_ptr + gates_at, tokens < count)
    q_ptr += (batch * q_batch + first * q_token + head // group.to(tl.int32) * q_head) * UNIT
    k_ptr += (batch * k_batch + first * k_token + head // group.to(tl.int32) * k_head) * UNIT
    q = read_tokens(q_ptr, q_token * UNIT, count, 0, KEY_DIM, KEYS)
    k = read_tokens(k_ptr, k_token * UNIT, count, 0, KEY_DIM, KEYS)

    log_decay = tl.cumsum(tl.where(g < LOWEST_GATE, LOWEST_GATE, g) * LOG2_E, 0)
    total = tl.sum(tl.where(tokens == CHUNK - 1, log_decay, 0.0))
    q_norm, k_norm = _norm_factor(q, normalize), _norm_factor(k, normalize)
    tl.store(factor_at(factors_ptr, place, LOG_DECAY), log_decay)
    tl.store(factor_at(factors_ptr, place, BETA), beta)
    tl.store(factor_at(factors_ptr, place, Q_NORM), q_norm)
    tl.store(factor_at(factors_ptr, place, K_NORM), k_norm)
    tl.store(factor_at(factors_ptr, place, Q_READS), tl.exp2(log_decay) * q_norm * scale)
    tl.store(factor_at(factors_ptr, place, K_READS), tl.exp2(log_decay) * k_norm)
    tl.store(factor_at(factors_ptr, place, K_WRITES), tl.exp2(total - log_decay) * k_norm * beta)

    written = decays_between(log_decay) * (k_norm * beta)[None, :]
    write_rows(scores_ptr, place * CHUNK, dot(q, tl.trans(k), None) * written * (q_norm * scale)[:, None])
    write_rows(inverse_ptr, place * CHUNK, _inverse(dot(k, tl.trans(k), None) * written * k_norm[:, None]))
