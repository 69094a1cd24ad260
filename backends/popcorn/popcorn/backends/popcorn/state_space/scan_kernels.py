"""The Mamba-2 scan, in chunks of tokens.

The forward walks a sequence with its state in registers, and keeps none. The backward walks it from both ends, for
each chunk's state and that of its gradient, after which all chunks are independent.

`decays` is [tiles, heads, 2, CHUNK]: the logarithm to base 2 of the decay from a chunk's start to each token, then
`dt`, which is 0 past a sequence's end. A chunk's state is [STATE_DIM, HEAD_DIM], and a sequence's is the transpose.
Whether there is an initial or a final state is not compiled in.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import INTERPRETED, LOG2_E, exp, narrowed, read, steps, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.state_space.sequences import UNIT, locate, span


@triton.jit
def _in_bfloat16(value: tl.tensor, like_ptr: tl.tensor) -> tl.tensor:
    if value.dtype == tl.float32:
        value = narrowed(value, like_ptr)
    if INTERPRETED:
        value = value.to(tl.float32)
    return value


@triton.jit
def _dot(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, like_ptr: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    """Only bfloat16 has the range for a state, so beside other inputs one is multiplied in float32."""
    if like_ptr.dtype.element_ty == tl.bfloat16:
        total = tl.dot(_in_bfloat16(left, like_ptr), _in_bfloat16(right, like_ptr), total)
    elif left.dtype == tl.float16 and right.dtype == tl.float16:
        total = tl.dot(left, right, total)
    else:
        total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, input_precision=PRECISION)
    return total


@triton.jit
def _tokens(
    first_ptr: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Up to `count` tokens, `stride` units apart."""
    token = tl.arange(0, ROWS)[:, None]
    offsets = token * (stride.to(tl.int32) * UNIT) + column[None, :]
    return tl.load(first_ptr + offsets, (token < count) & (column[None, :] < WIDTH), 0.0)


@triton.jit
def _write_tokens(
    first_ptr: tl.tensor, stride: tl.tensor, count: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    token = tl.arange(0, values.shape[0])[:, None]
    offsets = token * (stride.to(tl.int32) * UNIT) + column[None, :]
    write(first_ptr + offsets, values, (token < count) & (column[None, :] < WIDTH))


@triton.jit
def _decays(decays_ptr: tl.tensor, slot: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The logarithms up to each token and over the whole chunk, and `dt`."""
    decays_ptr += slot * (2 * CHUNK)
    token = tl.arange(0, CHUNK)
    return tl.load(decays_ptr + token), tl.load(decays_ptr + CHUNK - 1), tl.load(decays_ptr + CHUNK + token)


@triton.jit
def _between(logs: tl.tensor) -> tl.tensor:
    """The decay from the column's token to the row's, and 0 where that runs backwards."""
    token = tl.arange(0, logs.shape[0])
    return tl.exp2(tl.where(token[:, None] >= token[None, :], logs[:, None] - logs[None, :], float("-inf")))


@Kernel
def sum_decays(
    dt_ptr: tl.tensor,
    a_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    sequences: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    blocks = (heads.to(tl.int32) + HEADS - 1) // HEADS
    tile = tl.program_id(0) // blocks
    _, row, start, count, first = locate(edges_ptr, tile, sequences, seq, CHUNK)
    head, token = tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)[:, None], tl.arange(0, CHUNK)[None, :]
    dt = read(dt_ptr + (row * seq + start + first + token) * heads + head, (head < heads) & (token < count - first))
    logs = tl.cumsum(dt * (read(a_ptr + head, head < heads) * LOG2_E), 1)
    decays_ptr += (tile * heads + head) * (2 * CHUNK) + token
    tl.store(decays_ptr, logs, head < heads)
    tl.store(decays_ptr + CHUNK, dt, head < heads)


@Kernel
def scan_forward(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    d_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    y_ptr: tl.tensor,
    final_ptr: tl.tensor,
    has_initial: tl.int64,
    has_final: tl.int64,
    x_row: tl.int64,
    x_token: tl.int64,
    b_row: tl.int64,
    b_token: tl.int64,
    c_row: tl.int64,
    c_token: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    groups: tl.int64,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (HEAD_DIM + HEAD_BLOCK - 1) // HEAD_BLOCK
    owner = tl.program_id(0) // blocks
    sequence, head = owner // heads.to(tl.int32), owner % heads.to(tl.int32)
    row, start, count, tile = span(edges_ptr, sequence, seq, CHUNK)
    p, n = tl.program_id(0) % blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, STATE_BLOCK)
    group, y_token = head // (heads // groups), heads * (HEAD_DIM // UNIT)
    x_ptr += (row * x_row + start * x_token) * UNIT + head * HEAD_DIM
    b_ptr += (row * b_row + start * b_token) * UNIT + group * STATE_DIM
    c_ptr += (row * c_row + start * c_token) * UNIT + group * STATE_DIM
    y_ptr += ((row * seq + start) * heads + head) * HEAD_DIM
    entries = (owner.to(tl.int64) * HEAD_DIM + p[None, :]) * STATE_DIM + n[:, None]
    inside = (p[None, :] < HEAD_DIM) & (n[:, None] < STATE_DIM)

    state, skip = read(initial_ptr + entries, inside & (has_initial != 0)), tl.load(d_ptr + head)
    for chunk in steps(0, (count + CHUNK - 1) // CHUNK, num_stages=STAGES):
        first = chunk * CHUNK
        x = _tokens(x_ptr + first * x_token * UNIT, x_token, count - first, p, HEAD_DIM, CHUNK)
        b = _tokens(b_ptr + first * b_token * UNIT, b_token, count - first, n, STATE_DIM, CHUNK)
        c = _tokens(c_ptr + first * c_token * UNIT, c_token, count - first, n, STATE_DIM, CHUNK)
        logs, whole, dt = _decays(decays_ptr, (tile + chunk) * heads + head, CHUNK)
        scores = _dot(c, tl.trans(b), tl.zeros((CHUNK, CHUNK), tl.float32), x_ptr, PRECISION)
        y = _dot(c, state, tl.zeros((CHUNK, HEAD_BLOCK), tl.float32), x_ptr, PRECISION) * tl.exp2(logs)[:, None]
        y = _dot(scores * _between(logs) * dt[None, :], x, y + skip * x.to(tl.float32), x_ptr, PRECISION)
        _write_tokens(y_ptr + first * y_token * UNIT, y_token, count - first, p, HEAD_DIM, y)
        written = x.to(tl.float32) * (tl.exp2(whole - logs) * dt)[:, None]
        state = _dot(tl.trans(b), written, state * tl.exp2(whole), x_ptr, PRECISION)
    tl.store(final_ptr + entries, state, inside & (has_final != 0))


@Kernel
def scan_step(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    dt_ptr: tl.tensor,
    a_ptr: tl.tensor,
    d_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    y_ptr: tl.tensor,
    final_ptr: tl.tensor,
    has_initial: tl.int64,
    has_final: tl.int64,
    x_row: tl.int64,
    b_row: tl.int64,
    c_row: tl.int64,
    heads: tl.int64,
    groups: tl.int64,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
) -> None:
    """One token of each row."""
    blocks: tl.constexpr = (HEAD_DIM + HEAD_BLOCK - 1) // HEAD_BLOCK
    owner = (tl.program_id(0) // blocks).to(tl.int64)
    row, head = owner // heads, owner % heads
    p, n = tl.program_id(0) % blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, STATE_BLOCK)
    group = head // (heads // groups)
    entries = (owner * HEAD_DIM + p[:, None]) * STATE_DIM + n[None, :]
    inside = (p[:, None] < HEAD_DIM) & (n[None, :] < STATE_DIM)

    state, dt = read(initial_ptr + entries, inside & (has_initial != 0)), tl.load(dt_ptr + owner)
    x = read(x_ptr + row * x_row * UNIT + head * HEAD_DIM + p, p < HEAD_DIM)
    b = read(b_ptr + row * b_row * UNIT + group * STATE_DIM + n, n < STATE_DIM)
    c = read(c_ptr + row * c_row * UNIT + group * STATE_DIM + n, n < STATE_DIM)
    state = state * exp(dt * tl.load(a_ptr + head)) + (dt * x)[:, None] * b[None, :]
    write(y_ptr + owner * HEAD_DIM + p, tl.sum(state * c[None, :], 1) + tl.load(d_ptr + head) * x, p < HEAD_DIM)
    tl.store(final_ptr + entries, state, inside & (has_final != 0))


@Kernel
def chunk_states(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    initial_ptr: tl.tensor,
    dfinal_ptr: tl.tensor,
    states_ptr: tl.tensor,
    dinitial_ptr: tl.tensor,
    has_initial: tl.int64,
    has_final: tl.int64,
    dy_row: tl.int64,
    dy_token: tl.int64,
    x_row: tl.int64,
    x_token: tl.int64,
    b_row: tl.int64,
    b_token: tl.int64,
    c_row: tl.int64,
    c_token: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    groups: tl.int64,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`states` is [tiles, heads, 2, ...]: the state before a chunk, then the gradient of the one after it.

    The second is the same recurrence from the other end, with `dy` and `C` for `x` and `B`. Odd programs take it.
    """
    blocks: tl.constexpr = (STATE_DIM + STATE_BLOCK - 1) // STATE_BLOCK
    side, owner = tl.program_id(0) % 2, tl.program_id(0) // (2 * blocks)
    sequence, head = owner // heads.to(tl.int32), owner % heads.to(tl.int32)
    row, start, count, tile = span(edges_ptr, sequence, seq, CHUNK)
    p, n = tl.arange(0, HEAD_BLOCK), tl.program_id(0) // 2 % blocks * STATE_BLOCK + tl.arange(0, STATE_BLOCK)
    backwards = side == 1
    if backwards:
        x_ptr, x_row, x_token, b_ptr, b_row, b_token = dy_ptr, dy_row, dy_token, c_ptr, c_row, c_token
        initial_ptr = dfinal_ptr
    x_ptr += (row * x_row + start * x_token) * UNIT + head * HEAD_DIM
    b_ptr += (row * b_row + start * b_token) * UNIT + head // (heads // groups) * STATE_DIM
    entries = (owner.to(tl.int64) * HEAD_DIM + p[None, :]) * STATE_DIM + n[:, None]
    inside = (p[None, :] < HEAD_DIM) & (n[:, None] < STATE_DIM)

    state = read(initial_ptr + entries, inside & (tl.where(backwards, has_final, has_initial) != 0))
    chunks = (count + CHUNK - 1) // CHUNK
    for step in steps(0, chunks, num_stages=STAGES):
        chunk = tl.where(backwards, chunks - 1 - step, step)
        first, slot = chunk * CHUNK, (tile + chunk) * heads + head
        x = _tokens(x_ptr + first * x_token * UNIT, x_token, count - first, p, HEAD_DIM, CHUNK)
        b = _tokens(b_ptr + first * b_token * UNIT, b_token, count - first, n, STATE_DIM, CHUNK)
        logs, whole, dt = _decays(decays_ptr, slot, CHUNK)
        kept_ptr = states_ptr + (2 * slot + side) * (STATE_DIM * HEAD_DIM)
        write(kept_ptr + (n[:, None] * HEAD_DIM + p[None, :]), state, inside)
        weights = tl.exp2(tl.where(backwards, logs, whole - logs)) * tl.where(backwards, 1.0, dt)
        state = _dot(tl.trans(b), x.to(tl.float32) * weights[:, None], state * tl.exp2(whole), x_ptr, PRECISION)
    tl.store(dinitial_ptr + entries, state, inside & backwards & (has_initial != 0))


@triton.jit
def _state_and_gradient(
    states_ptr: tl.tensor, slot: tl.tensor, n: tl.tensor, p: tl.tensor, STATE_DIM: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    states_ptr += slot * (2 * STATE_DIM * HEAD_DIM) + (n[:, None] * HEAD_DIM + p[None, :])
    inside = (n[:, None] < STATE_DIM) & (p[None, :] < HEAD_DIM)
    return tl.load(states_ptr, inside, 0.0), tl.load(states_ptr + STATE_DIM * HEAD_DIM, inside, 0.0)


@Kernel
def head_gradients(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    states_ptr: tl.tensor,
    a_ptr: tl.tensor,
    d_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    ddt_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    dy_row: tl.int64,
    dy_token: tl.int64,
    x_row: tl.int64,
    x_token: tl.int64,
    b_row: tl.int64,
    b_token: tl.int64,
    c_row: tl.int64,
    c_token: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    groups: tl.int64,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Those of `x` and `dt`, for one head of one chunk. `partials` is [tiles, heads, 2]: shares of `A`'s and `D`'s.

    A token's decay gets the gradient of each path that crosses it, from an earlier token or chunk to a later one.
    """
    slot = tl.program_id(0).to(tl.int64)
    tile, head = tl.program_id(0) // heads.to(tl.int32), tl.program_id(0) % heads.to(tl.int32)
    _, row, start, count, first = locate(edges_ptr, tile, sequences, seq, CHUNK)
    start, count = start + first, count - first
    if count <= 0:
        tl.store(partials_ptr + 2 * slot + tl.arange(0, 2), 0.0)
        return
    p, token, group = tl.arange(0, HEAD_BLOCK), tl.arange(0, CHUNK), head // (heads // groups)
    x_ptr += (row * x_row + start * x_token) * UNIT + head * HEAD_DIM
    dy_ptr += (row * dy_row + start * dy_token) * UNIT + head * HEAD_DIM
    b_ptr += (row * b_row + start * b_token) * UNIT + group * STATE_DIM
    c_ptr += (row * c_row + start * c_token) * UNIT + group * STATE_DIM
    x, dy = _tokens(x_ptr, x_token, count, p, HEAD_DIM, CHUNK), _tokens(dy_ptr, dy_token, count, p, HEAD_DIM, CHUNK)
    logs, whole, dt = _decays(decays_ptr, slot, CHUNK)

    # Rows write to the state, and columns read it.
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    recalled, dwritten = tl.zeros((CHUNK, HEAD_BLOCK), tl.float32), tl.zeros((CHUNK, HEAD_BLOCK), tl.float32)
    through = tl.zeros((STATE_BLOCK,), tl.float32)
    for lowest in steps(0, STATE_DIM, STATE_BLOCK, num_stages=STAGES):
        n = lowest + tl.arange(0, STATE_BLOCK)
        b, c = _tokens(b_ptr, b_token, count, n, STATE_DIM, CHUNK), _tokens(c_ptr, c_token, count, n, STATE_DIM, CHUNK)
        state, dstate = _state_and_gradient(states_ptr, slot, n, p, STATE_DIM, HEAD_DIM)
        scores = _dot(b, tl.trans(c), scores, x_ptr, PRECISION)
        recalled = _dot(c, state, recalled, x_ptr, PRECISION)
        dwritten = _dot(b, dstate, dwritten, x_ptr, PRECISION)
        through += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)

    entering = tl.sum(recalled * dy.to(tl.float32), 1) * tl.exp2(logs)
    dwritten *= tl.exp2(whole - logs)[:, None]
    leaving = tl.sum(dwritten * x.to(tl.float32), 1)
    later = token[None, :] - token[:, None]
    scores *= tl.exp2(tl.where(later >= 0, logs[None, :] - logs[:, None], float("-inf")))
    dx = _dot(scores, dy, dwritten, x_ptr, PRECISION) * dt[:, None] + tl.load(d_ptr + head) * dy.to(tl.float32)
    place = (row * seq + start) * heads + head
    _write_tokens(dx_ptr + place * HEAD_DIM, heads * (HEAD_DIM // UNIT), count, p, HEAD_DIM, dx)

    pairs = _dot(x, tl.trans(dy), tl.zeros((CHUNK, CHUNK), tl.float32), x_ptr, PRECISION)
    dskip = tl.sum(tl.sum(tl.where(later == 0, pairs, 0.0), 1))
    pairs *= scores
    ddt = leaving + tl.sum(pairs, 1)
    pairs = tl.where(later > 0, pairs * dt[:, None], 0.0)
    ending = entering + tl.sum(pairs, 0) - tl.sum(pairs, 1)
    # The columns are the tokens that a path crosses.
    crossing = tl.where(later > 0, (leaving * dt)[:, None], ending[:, None])
    dlog = tl.sum(crossing, 0) + tl.sum(through) * tl.exp2(whole)
    tl.store(ddt_ptr + place + token * heads, ddt + dlog * tl.load(a_ptr + head), token < count)
    tl.store(partials_ptr + 2 * slot, tl.sum(dlog * dt))
    tl.store(partials_ptr + 2 * slot + 1, dskip)


@Kernel
def group_gradients(
    x_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    states_ptr: tl.tensor,
    db_ptr: tl.tensor,
    dc_ptr: tl.tensor,
    dy_row: tl.int64,
    dy_token: tl.int64,
    x_row: tl.int64,
    x_token: tl.int64,
    b_row: tl.int64,
    b_token: tl.int64,
    c_row: tl.int64,
    c_token: tl.int64,
    sequences: tl.int64,
    seq: tl.int64,
    heads: tl.int64,
    groups: tl.int64,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    STATE_BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Those of `B` and `C`, for one group of one chunk. It walks the group's heads, so nothing is added atomically."""
    blocks: tl.constexpr = (STATE_DIM + STATE_BLOCK - 1) // STATE_BLOCK
    owner, members = tl.program_id(0) // blocks, (heads // groups).to(tl.int32)
    tile, group = owner // groups.to(tl.int32), owner % groups.to(tl.int32)
    _, row, start, count, first = locate(edges_ptr, tile, sequences, seq, CHUNK)
    start, count = start + first, count - first
    if count <= 0:
        return
    p, n = tl.arange(0, HEAD_BLOCK), tl.program_id(0) % blocks * STATE_BLOCK + tl.arange(0, STATE_BLOCK)
    x_ptr += (row * x_row + start * x_token) * UNIT
    dy_ptr += (row * dy_row + start * dy_token) * UNIT

    dscores = tl.zeros((CHUNK, CHUNK), tl.float32)
    db, dc = tl.zeros((CHUNK, STATE_BLOCK), tl.float32), tl.zeros((CHUNK, STATE_BLOCK), tl.float32)
    for member in steps(0, members, num_stages=STAGES):
        head = group * members + member
        x = _tokens(x_ptr + head * HEAD_DIM, x_token, count, p, HEAD_DIM, CHUNK)
        dy = _tokens(dy_ptr + head * HEAD_DIM, dy_token, count, p, HEAD_DIM, CHUNK)
        state, dstate = _state_and_gradient(states_ptr, tile * heads + head, n, p, STATE_DIM, HEAD_DIM)
        logs, whole, dt = _decays(decays_ptr, tile * heads + head, CHUNK)
        dscores += _dot(dy, tl.trans(x), tl.zeros_like(dscores), x_ptr, PRECISION) * _between(logs) * dt[None, :]
        dc += _dot(dy, tl.trans(state), tl.zeros_like(dc), x_ptr, PRECISION) * tl.exp2(logs)[:, None]
        db += _dot(x, tl.trans(dstate), tl.zeros_like(db), x_ptr, PRECISION) * (tl.exp2(whole - logs) * dt)[:, None]

    b_ptr += (row * b_row + start * b_token) * UNIT + group * STATE_DIM
    c_ptr += (row * c_row + start * c_token) * UNIT + group * STATE_DIM
    dc = _dot(dscores, _tokens(b_ptr, b_token, count, n, STATE_DIM, CHUNK), dc, x_ptr, PRECISION)
    db = _dot(tl.trans(dscores), _tokens(c_ptr, c_token, count, n, STATE_DIM, CHUNK), db, x_ptr, PRECISION)
    place, stride = ((row * seq + start) * groups + group) * STATE_DIM, groups * (STATE_DIM // UNIT)
    _write_tokens(db_ptr + place, stride, count, n, STATE_DIM, db)
    _write_tokens(dc_ptr + place, stride, count, n, STATE_DIM, dc)
