"""Flash attention. A program owns a tile of one head's queries, or of its keys, and walks the other side in steps.

A query sees the keys from `behind` before its own place to `ahead` after it. Strides count 16 bytes, so that none is
specialised on and loads are still wide. Results are dense, and `lse` is [q_heads, tokens]. Logarithms are to base 2.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import INTERPRETED, LOG2_E, LOWEST, narrowed, steps, tanh
from popcorn.backends.popcorn.launch import Kernel

STRIDE_UNIT = tl.constexpr(8)
PROBES = tl.constexpr(128)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def _locate(
    edges_ptr: tl.tensor,
    tile: tl.tensor,
    sequences: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    ROWS: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's batch, its sequence's first token, its own first row there, and the sequence's lengths on both sides.

    Packed sequence `s` has the tiles from `edges[s] // ROWS + s`: always enough, and found with no table.
    """
    if edges_ptr is None:
        own_count, other_count = own.to(tl.int32), other.to(tl.int32)
        tiles = (own_count + ROWS - 1) // ROWS
        batch, start, place = tile // tiles, tile * 0, tile % tiles
    else:
        found, span = tile * 0, sequences.to(tl.int32)
        while span > 1:
            span = (span + PROBES - 1) // PROBES
            probes = found + tl.arange(0, PROBES) * span
            edges = tl.load(edges_ptr + probes, probes < sequences, 0)
            reached = (probes > found) & (probes < sequences) & (edges // ROWS + probes <= tile)
            found += tl.sum(reached.to(tl.int32)) * span
        # Boundaries are never checked, so they are kept inside the tensors.
        start = tl.minimum(tl.maximum(tl.load(edges_ptr + found), 0), own.to(tl.int32))
        own_count = tl.minimum(tl.maximum(tl.load(edges_ptr + found + 1), start), own.to(tl.int32)) - start
        batch, place, other_count = tile * 0, tile - start // ROWS - found, own_count
        tiles = (own_count + ROWS - 1) // ROWS
    if LAST_FIRST:
        place = tiles - 1 - place
    # A spare tile starts past its sequence's end.
    return batch.to(tl.int64), start.to(tl.int64), tl.where(place < 0, tiles, place) * ROWS, own_count, other_count


@triton.jit
def _read(
    head_ptr: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    mask = row < count - first
    if WIDTH < BLOCK:
        mask &= column < WIDTH
    offsets = row * (stride.to(tl.int32) * STRIDE_UNIT) + column
    return tl.load(head_ptr + first * stride * STRIDE_UNIT + offsets, mask, 0.0)


@triton.jit
def _write(
    result_ptr: tl.tensor,
    tile: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    heads: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    place = result_ptr + (token * heads + head) * WIDTH + (row * (heads * WIDTH) + column)
    tl.store(place, narrowed(tile, result_ptr), (row < count) & (column < WIDTH))


@triton.jit
def _scores(own: tl.tensor, other: tl.tensor, squash: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    scores = _dot(own, tl.trans(other), tl.zeros((own.shape[0], other.shape[0]), tl.float32))
    if CAPPED:
        scores = tanh(scores * squash)
    return scores


@triton.jit
def _hide(
    scores: tl.tensor, place: tl.tensor, at: tl.tensor, count: tl.tensor, behind: tl.tensor, ahead: tl.tensor
) -> tl.tensor:
    """The first row stands at `place` among the columns, which start at `at`. Only a step on an edge pays for this."""
    last = at + scores.shape[1] - 1
    if (at < place + scores.shape[0] - 1 - behind) | (last > place + ahead) | (last >= count):
        own, column = place - at + tl.arange(0, scores.shape[0])[:, None], tl.arange(0, scores.shape[1])[None, :]
        seen = (column >= own - behind) & (column <= tl.minimum(own + ahead, count - 1 - at))
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def _reach(
    place: tl.tensor, rows: tl.tensor, count: tl.tensor, behind: tl.tensor, ahead: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first column that any of these rows sees, and the steps to the last.

    There is always one. Around a loop that may be skipped, ptxas makes each product wait for the last.
    """
    low = tl.maximum(place - behind, 0)
    return low, tl.maximum((tl.minimum(place + rows + ahead, count) - low + STEP - 1) // STEP, 1)


@Kernel
def flash_forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    sequences: tl.int64,
    tokens: tl.int64,
    seq: tl.int64,
    kv_seq: tl.int64,
    q_heads: tl.int64,
    group: tl.int64,
    behind: tl.int64,
    ahead: tl.int64,
    squash: tl.float32,
    factor: tl.float32,
    CAPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A logit is `factor` times the product, or under CAPPED times the tanh of `squash` times the product."""
    heads, back, on = q_heads.to(tl.int32), behind.to(tl.int32), ahead.to(tl.int32)
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, start, first, queries, keys = _locate(edges_ptr, tile, sequences, seq, kv_seq, ROWS, True)
    if first < queries:
        kv_head = head // group.to(tl.int32)
        q_ptr += (batch * q_batch + start * q_token + head * q_head) * STRIDE_UNIT
        k_ptr += (batch * k_batch + start * k_token + kv_head * k_head) * STRIDE_UNIT
        v_ptr += (batch * v_batch + start * v_token + kv_head * v_head) * STRIDE_UNIT
        q = _read(q_ptr, q_token, first, queries, ROWS, WIDTH, BLOCK)
        # This weight of 1 vanishes at the first key, and a row that sees none comes out as zeros.
        top, total = tl.full((ROWS,), LOWEST, tl.float32), tl.full((ROWS,), 1.0, tl.float32)
        mixed = tl.zeros((ROWS, BLOCK), tl.float32)
        place = first + keys - queries
        low, turns = _reach(place, tl.minimum(queries - first, ROWS), keys, back, on, STEP)
        for turn in steps(0, turns, num_stages=STAGES):
            at = low + turn * STEP
            k = _read(k_ptr, k_token, at, keys, STEP, WIDTH, BLOCK)
            v = _read(v_ptr, v_token, at, keys, STEP, WIDTH, BLOCK)
            scores = _hide(_scores(q, k, squash, CAPPED), place, at, keys, back, on)
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            weights, fade = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * fade + tl.sum(weights, 1)
            mixed = _dot(narrowed(weights, v_ptr), v, mixed * fade[:, None])
        share = 1.0 / total
        # It comes last, since beside a high sink the weights would be too small for float16.
        if sinks_ptr is not None:
            sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
            fade, top = tl.exp2(tl.minimum(top - sink, 0.0)), tl.maximum(top, sink)
            total = total * fade + tl.exp2(sink - top)
            share = fade / total
        token, row = batch * seq + start + first, tl.arange(0, ROWS)
        _write(out_ptr, mixed * share[:, None], token, head, heads, queries - first, WIDTH)
        tl.store(lse_ptr + head * tokens + token + row, top + tl.log2(total), row < queries - first)


@Kernel
def flash_query_gradient(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    out_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    exact_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    sequences: tl.int64,
    tokens: tl.int64,
    seq: tl.int64,
    kv_seq: tl.int64,
    q_heads: tl.int64,
    group: tl.int64,
    behind: tl.int64,
    ahead: tl.int64,
    squash: tl.float32,
    factor: tl.float32,
    scale: tl.float32,
    CAPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """It also writes the pairs, for the other gradients: each `lse`, and the output's product with its gradient.

    `exact` is that product without the output's rounding, which the sinks' gradient would show.
    """
    heads, back, on = q_heads.to(tl.int32), behind.to(tl.int32), ahead.to(tl.int32)
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    batch, start, first, queries, keys = _locate(edges_ptr, tile, sequences, seq, kv_seq, ROWS, True)
    if first < queries:
        kv_head = head // group.to(tl.int32)
        q_ptr += (batch * q_batch + start * q_token + head * q_head) * STRIDE_UNIT
        k_ptr += (batch * k_batch + start * k_token + kv_head * k_head) * STRIDE_UNIT
        v_ptr += (batch * v_batch + start * v_token + kv_head * v_head) * STRIDE_UNIT
        origin, row = batch * seq + start, first + tl.arange(0, ROWS)
        dense, stride = (origin * heads + head) * WIDTH, q_heads * (WIDTH // STRIDE_UNIT)
        q = _read(q_ptr, q_token, first, queries, ROWS, WIDTH, BLOCK)
        dout = _read(dout_ptr + dense, stride, first, queries, ROWS, WIDTH, BLOCK)
        out = _read(out_ptr + dense, stride, first, queries, ROWS, WIDTH, BLOCK)
        lse = tl.load(lse_ptr + head * tokens + origin + row, row < queries, 0.0)
        delta = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
        tl.store(pairs_ptr + (head * tokens + origin + row) * 2, lse, row < queries)
        tl.store(pairs_ptr + (head * tokens + origin + row) * 2 + 1, delta, row < queries)
        dq, exact = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS,), tl.float32)
        place = first + keys - queries
        low, turns = _reach(place, tl.minimum(queries - first, ROWS), keys, back, on, STEP)
        for turn in steps(0, turns, num_stages=STAGES):
            at = low + turn * STEP
            k = _read(k_ptr, k_token, at, keys, STEP, WIDTH, BLOCK)
            v = _read(v_ptr, v_token, at, keys, STEP, WIDTH, BLOCK)
            scores = _scores(q, k, squash, CAPPED)
            dweights = _scores(dout, v, squash, False)
            dscores = dweights - delta[:, None]
            if CAPPED:
                dscores *= 1.0 - scores * scores
            weights = tl.exp2(_hide(scores, place, at, keys, back, on) * factor - lse[:, None])
            dq = _dot(narrowed(weights * dscores, k_ptr), k, dq)
            if exact_ptr is not None:
                exact += tl.sum(weights * dweights, 1)
        if exact_ptr is not None:
            tl.store(exact_ptr + head * tokens + origin + row, exact, row < queries)
        _write(dq_ptr, dq * scale, origin + first, head, heads, queries - first, WIDTH)


@Kernel
def flash_key_gradients(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    dout_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    sequences: tl.int64,
    tokens: tl.int64,
    seq: tl.int64,
    kv_seq: tl.int64,
    q_heads: tl.int64,
    group: tl.int64,
    behind: tl.int64,
    ahead: tl.int64,
    squash: tl.float32,
    factor: tl.float32,
    scale: tl.float32,
    CAPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Either result may be absent. One loop walks every query head of the group, so the sums have a fixed order."""
    # Seen from a key, the queries that look behind are ahead.
    members, back, on = group.to(tl.int32), ahead.to(tl.int32), behind.to(tl.int32)
    kv_heads = q_heads.to(tl.int32) // members
    kv_head, tile = tl.program_id(0) % kv_heads, tl.program_id(0) // kv_heads
    batch, start, first, keys, queries = _locate(edges_ptr, tile, sequences, kv_seq, seq, ROWS, False)
    if first < keys:
        q_ptr += (batch * q_batch + start * q_token) * STRIDE_UNIT
        k_ptr += (batch * k_batch + start * k_token + kv_head * k_head) * STRIDE_UNIT
        v_ptr += (batch * v_batch + start * v_token + kv_head * v_head) * STRIDE_UNIT
        origin, stride = batch * seq + start, q_heads * (WIDTH // STRIDE_UNIT)
        dout_ptr += origin * q_heads * WIDTH
        k = _read(k_ptr, k_token, first, keys, ROWS, WIDTH, BLOCK)
        v = _read(v_ptr, v_token, first, keys, ROWS, WIDTH, BLOCK)
        dk, dv = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
        place = first + queries - keys
        low, turns = _reach(place, tl.minimum(keys - first, ROWS), queries, back, on, STEP)
        for turn in steps(0, tl.maximum(turns * members, 1), num_stages=STAGES):
            at, head = low + turn // members * STEP, kv_head * members + turn % members
            q = _read(q_ptr + head * q_head * STRIDE_UNIT, q_token, at, queries, STEP, WIDTH, BLOCK)
            dout = _read(dout_ptr + head * WIDTH, stride, at, queries, STEP, WIDTH, BLOCK)
            row, pairs = tl.arange(0, STEP)[:, None], pairs_ptr + (head * tokens + origin + at) * 2
            lse, delta = tl.split(tl.load(pairs + (row * 2 + tl.arange(0, 2)[None, :]), row < queries - at, 0.0))
            scores = _scores(k, q, squash, CAPPED)
            if dk_ptr is not None:
                dscores = _scores(v, dout, squash, False) - delta[None, :]
                if CAPPED:
                    dscores *= 1.0 - scores * scores
            weights = tl.exp2(_hide(scores, place, at, queries, back, on) * factor - lse[None, :])
            if dv_ptr is not None:
                dv = _dot(narrowed(weights, q_ptr), dout, dv)
            if dk_ptr is not None:
                dk = _dot(narrowed(weights * dscores, q_ptr), q, dk)
        token = batch * kv_seq + start + first
        if dk_ptr is not None:
            _write(dk_ptr, dk * scale, token, kv_head, kv_heads, keys - first, WIDTH)
        if dv_ptr is not None:
            _write(dv_ptr, dv, token, kv_head, kv_heads, keys - first, WIDTH)
