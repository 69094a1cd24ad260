"""The gate and its gradient on a tile of rows, for the end of a product and as kernels of their own.

Every gate is `g * sigmoid(g * (linear + cubic * g * g))`. `before` and `after` bound it on either side of that.
"""

import math

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import narrowed, read, sigmoid, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.kernels.linear._experts import Gate

_GELU_LINEAR, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def scalars(gate: Gate) -> tuple[float | bool, ...]:
    """The kernels' arguments from `linear` to `INTERLEAVED`."""
    alpha, limit = float(gate.alpha), math.inf if gate.limit is None else float(gate.limit)
    curve = (alpha, 0.0) if gate.gate == "swiglu" else (_GELU_LINEAR * alpha, _GELU_LINEAR * _GELU_CUBIC * alpha**3)
    bounds = (math.inf, limit) if gate.limit_after else (limit, math.inf)
    return *curve, float(gate.up_offset), *bounds, gate.limit is not None, bool(gate.interleaved)


@triton.jit
def paired_columns(block: tl.tensor, features: int, HALF: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """The first projection's columns for a block of hidden features, and which of them exist."""
    lane = tl.arange(0, 2 * HALF)
    if INTERLEAVED:
        column = block * 2 * HALF + lane
        present = column < 2 * features
    else:
        feature = block * HALF + lane % HALF
        column, present = feature + lane // HALF * features, feature < features
    return column, present


@triton.jit
def _parted(pairs: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    if INTERLEAVED:
        halves = tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2))
    else:
        halves = tl.permute(tl.reshape(pairs, (pairs.shape[0], 2, pairs.shape[1] // 2)), (0, 2, 1))
    return tl.split(halves)


@triton.jit
def _at_most(value: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(value, bound, tl.PropagateNan.ALL)


@triton.jit
def _factors(gate: tl.tensor, up: tl.tensor, curve: tl.tensor, CLAMPED: tl.constexpr) -> tl.tensor:
    """The two factors of a hidden feature, and the slope of the first."""
    linear, cubic, offset, before, after = curve
    held = gate
    if CLAMPED:
        held, limit = _at_most(gate, before), tl.minimum(before, after)
        up = tl.maximum(_at_most(up, limit), -limit, tl.PropagateNan.ALL)
    bend = cubic * held * held
    share = sigmoid(held * (linear + bend))
    activated = held * share
    slope = share + activated * (1.0 - share) * (linear + 3.0 * bend)
    if CLAMPED:
        slope = tl.where((gate <= before) & (activated <= after), slope, 0.0)
        activated = _at_most(activated, after)
    return activated, up + offset, slope


@triton.jit
def write_hidden(
    pairs: tl.tensor,
    shares_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    row: tl.tensor,
    own: tl.tensor,
    block: tl.tensor,
    features: int,
    curve: tl.tensor,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """A row carries its share from here on, so that nothing after the second product needs it."""
    gate, up = _parted(pairs, INTERLEAVED)
    activated, up, _ = _factors(gate.to(tl.float32), up.to(tl.float32), curve, CLAMPED)
    feature = block * gate.shape[1] + tl.arange(0, gate.shape[1])[None, :]
    hidden = activated * up * tl.load(shares_ptr + row, own, 0.0)
    write(hidden_ptr + row * features + feature, hidden, own & (feature < features))


@triton.jit
def write_gradients(
    of_hidden_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    of_projected_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    row: tl.tensor,
    own: tl.tensor,
    block: tl.tensor,
    features: int,
    curve: tl.tensor,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """`of_hidden` lacks the row's share. Also rebuilds the hidden features, and sums a part of that share's."""
    feature = block * HALF + tl.arange(0, HALF)[None, :]
    mask = own & (feature < features)
    of_hidden = read(of_hidden_ptr + row * features + feature, mask)
    if INTERLEAVED:
        column = block * 2 * HALF + tl.arange(0, 2 * HALF)[None, :]
        place, paired = row * 2 * features + column, own & (column < 2 * features)
        gate, up = _parted(tl.load(projected_ptr + place, paired, 0.0), True)
        gate, up = gate.to(tl.float32), up.to(tl.float32)
    else:
        place = row * 2 * features + feature
        gate, up = read(projected_ptr + place, mask), read(projected_ptr + place + features, mask)
    activated, shifted, slope = _factors(gate, up, curve, CLAMPED)
    share, hidden = tl.load(shares_ptr + row, own, 0.0), activated * shifted
    parts = (features + HALF - 1) // HALF
    tl.store(partial_ptr + row * parts + block, tl.sum(of_hidden * hidden, 1)[:, None], own)
    write(hidden_ptr + row * features + feature, hidden * share, mask)
    of_hidden *= share
    of_gate, of_up = of_hidden * shifted * slope, of_hidden * activated
    if CLAMPED:
        of_up = tl.where(tl.abs(up) <= tl.minimum(curve[3], curve[4]), of_up, 0.0)
    if INTERLEAVED:
        both = tl.join(narrowed(of_gate, of_projected_ptr), narrowed(of_up, of_projected_ptr))
        tl.store(of_projected_ptr + place, tl.reshape(both, (both.shape[0], 2 * HALF)), paired)
    else:
        write(of_projected_ptr + place, of_gate, mask)
        write(of_projected_ptr + place + features, of_up, mask)


@triton.jit
def table_entry(table_ptr: tl.tensor, width: int, WIDTH: tl.constexpr) -> tl.tensor:
    """This program's expert, first row, end of rows and block of columns. Neighbours share their rows."""
    across = (width + WIDTH - 1) // WIDTH
    entry = table_ptr + tl.program_id(0) // across * 3
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2), tl.program_id(0) % across


@Kernel
def forward(
    projected_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    table_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    features: int,
    linear: tl.float32,
    cubic: tl.float32,
    offset: tl.float32,
    before: tl.float32,
    after: tl.float32,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEIGHT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Adds the bias to `projected` in place."""
    expert, first, end, block = table_entry(table_ptr, features, HALF)
    row = (first + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
    column, present = paired_columns(block, features, HALF, INTERLEAVED)
    place, mask = projected_ptr + row * 2 * features + column[None, :], (row < end) & present[None, :]
    pairs = tl.load(place, mask, 0.0)
    if bias_ptr is not None:
        bias = read(bias_ptr + expert * 2 * features + column, present)
        pairs = narrowed(pairs.to(tl.float32) + bias[None, :], projected_ptr)
        tl.store(place, pairs, mask)
    curve = (linear, cubic, offset, before, after)
    write_hidden(pairs, shares_ptr, hidden_ptr, row, row < end, block, features, curve, CLAMPED, INTERLEAVED)


@Kernel
def backward(
    of_hidden_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    edges_ptr: tl.tensor,
    of_projected_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    experts: tl.int64,
    features: int,
    linear: tl.float32,
    cubic: tl.float32,
    offset: tl.float32,
    before: tl.float32,
    after: tl.float32,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEIGHT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    across = (features + HALF - 1) // HALF
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    block, own = tl.program_id(0) % across, row < tl.load(edges_ptr + experts)
    write_gradients(
        of_hidden_ptr, projected_ptr, shares_ptr, of_projected_ptr, hidden_ptr, partial_ptr, row, own, block,
        features, (linear, cubic, offset, before, after), CLAMPED, INTERLEAVED, HALF,
    )  # fmt: skip
