"""Log-probabilities from logits that come a slice of the vocabulary at a time, and their gradient.

A score is `logit * scale`, or with a `cap` above 0 `cap * tanh(logit * scale)`. No option is compiled in, so that
every caller gets the same bits. A slice has `width` columns from `first` on, in rows padded to `stride`.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import LN_2, LOWEST, exp, read, steps, tanh, write
from popcorn.backends.popcorn.launch import Kernel

# What a row carries from slice to slice, by place: its highest score; the sums of e = exp(score - peak), of
# e * (score - peak) and of the scores; its label's score; and its highest logit.
PEAK, TOTAL, WEIGHTED, SUM, CHOSEN, BEST, STATE_SIZE = map(tl.constexpr, range(7))
# The exponential is 0 here, and unlike -inf this can be multiplied by it.
FLOOR = tl.constexpr(-1e4)
NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def _scores(logits: tl.tensor, scale: float, cap: float) -> tl.tensor:
    scores = logits * scale
    if cap > 0:
        scores = cap * tanh(scores)
    return scores


@triton.jit
def _moved(total: tl.tensor, weighted: tl.tensor, peak: tl.tensor, higher: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two sums, measured from a higher peak."""
    drop = tl.maximum(peak - higher, FLOOR)
    decay = exp(drop)
    return total * decay, (weighted + drop * total) * decay


@Kernel
def forward(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    state_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    top_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    stride: int,
    first: tl.int64,
    width: tl.int64,
    ignored: tl.int64,
    scale: tl.float32,
    cap: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row. It stores the results for the vocabulary so far, so the last slice leaves the true ones."""
    row = tl.program_id(0).to(tl.int64)
    start = logits_ptr + row * stride

    # Each thread keeps sums of its own, so the loop has no barrier.
    VECTOR: tl.constexpr = 128 // logits_ptr.dtype.element_ty.primitive_bitwidth
    offsets = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    peaks = tl.full((BLOCK // VECTOR,), LOWEST, tl.float32)
    totals = tl.zeros((BLOCK // VECTOR,), tl.float32)
    weighteds = tl.zeros((BLOCK // VECTOR,), tl.float32)
    sums = tl.zeros((BLOCK // VECTOR,), tl.float32)
    bests = tl.full((BLOCK // VECTOR,), float("-inf"), tl.float32)
    tops = tl.zeros((BLOCK // VECTOR,), tl.int32)
    for at in steps(0, stride, BLOCK):
        columns = at + offsets
        inside = columns < tl.cast(width, tl.int32)
        logits = tl.where(inside, read(start + columns, columns < stride), float("-inf"))
        highest = tl.max(logits, 1)
        tops = tl.where(highest > bests, tl.min(tl.where(logits == highest[:, None], columns, NO_COLUMN), 1), tops)
        bests = tl.maximum(bests, highest)

        scores = _scores(logits, scale, cap)
        sums += tl.sum(tl.where(inside, scores, 0.0), 1)
        scores = tl.where(inside, scores, float("-inf"))
        higher = tl.maximum(peaks, tl.max(scores, 1))
        totals, weighteds = _moved(totals, weighteds, peaks, higher)
        below = scores - higher[:, None]
        weights = exp(below)
        totals += tl.sum(weights, 1)
        weighteds += tl.sum(weights * tl.maximum(below, FLOOR), 1)
        peaks = higher

    own_peak, own_best = tl.max(peaks), tl.max(bests)
    totals, weighteds = _moved(totals, weighteds, peaks, own_peak)
    own_total, own_weighted, own_sum = tl.sum(totals), tl.sum(weighteds), tl.sum(sums)
    own_top = tl.min(tl.where(bests == own_best, tops, NO_COLUMN))

    state, later = state_ptr + row * STATE_SIZE, tl.cast(first, tl.int64) > 0
    old_peak = tl.load(state + PEAK, mask=later, other=LOWEST)
    old_best = tl.load(state + BEST, mask=later, other=float("-inf"))
    peak = tl.maximum(old_peak, own_peak)
    own_total, own_weighted = _moved(own_total, own_weighted, own_peak, peak)
    total, weighted = _moved(read(state + TOTAL, later), read(state + WEIGHTED, later), old_peak, peak)
    total, weighted, summed = total + own_total, weighted + own_weighted, read(state + SUM, later) + own_sum
    top = tl.where(own_best > old_best, own_top.to(tl.int64) + first, tl.load(top_ptr + row, mask=later, other=0))

    label = tl.load(labels_ptr + row)
    here = (label >= first) & (label - first < width)
    # Checking labels on the host would wait for the GPU, so one that is in no slice gives NaN.
    earlier = tl.load(state + CHOSEN, mask=later, other=float("nan"))
    chosen = tl.where(here, _scores(read(start + (label - first), here), scale, cap), earlier)
    # Every thread reads the state that is about to be overwritten.
    tl.debug_barrier()

    tl.store(state + PEAK, peak)
    tl.store(state + TOTAL, total)
    tl.store(state + WEIGHTED, weighted)
    tl.store(state + SUM, summed)
    tl.store(state + CHOSEN, tl.where(label == ignored, 0.0, chosen))
    tl.store(state + BEST, tl.maximum(old_best, own_best))
    log_total = tl.log2(total) * LN_2
    tl.store(logprobs_ptr + row, tl.where(label == ignored, 0.0, chosen - peak - log_total))
    tl.store(entropy_ptr + row, log_total - weighted / total)
    tl.store(top_ptr + row, top)
    tl.store(mean_ptr + row, summed / tl.cast(first + width, tl.float32))
    tl.store(logsumexp_ptr + row, peak + log_total)


@Kernel
def backward(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    state_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    stride: int,
    first: tl.int64,
    vocab: tl.int64,
    ignored: tl.int64,
    scale: tl.float32,
    cap: tl.float32,
    BLOCK: tl.constexpr,
) -> None:
    """Replaces logits, and their padding, by the gradient. One program a block of a row.

    A row of `upstream` is for the log-probability, the entropy, the mean and the logsumexp.
    """
    blocks = (stride + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    state, upstream, label = state_ptr + row * STATE_SIZE, upstream_ptr + row * 4, tl.load(labels_ptr + row)
    for_label = tl.where((label >= 0) & (label < vocab), tl.load(upstream), float("nan"))
    for_label = tl.where(label == ignored, 0.0, for_label)
    total = tl.load(state + TOTAL)

    at = logits_ptr + row * stride + columns
    scores = _scores(read(at, columns < stride), scale, cap)
    below = scores - tl.load(state + PEAK)
    probabilities = exp(below) * (1.0 / total)
    # log p + entropy, with no logarithm to cancel.
    excess = tl.maximum(below, FLOOR) - tl.load(state + WEIGHTED) / total
    gradient = for_label * (tl.where(columns == (label - first).to(tl.int32), 1.0, 0.0) - probabilities)
    gradient += probabilities * (tl.load(upstream + 3) - tl.load(upstream + 1) * excess)
    gradient = (gradient + tl.load(upstream + 2) / tl.cast(vocab, tl.float32)) * scale
    if cap > 0:
        gradient *= (cap - scores) * (cap + scores) * (1.0 / cap)
    write(at, gradient, columns < stride)
