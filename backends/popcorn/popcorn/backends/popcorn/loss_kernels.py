"""Cross entropy of rows of logits, and its gradient.

A score is `logit * scale`, or under CAPPED `cap * tanh(logit * scale)`. A row is read as an aligned body of
8-element vectors plus at most 14 edge elements, so that an odd vocabulary is as fast as a round one.
"""

import triton
import triton.language as tl

from popcorn.backends.popcorn.language import LN_2, LOG2_E, LOWEST, exp, read, steps, tanh, write
from popcorn.backends.popcorn.launch import Kernel


@triton.jit
def _split_row(start: tl.tensor, vocab: int) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The body's first column and its length, then the edge's columns and their mask."""
    head = ((start + 7) // 8 * 8 - start).to(tl.int32)
    length = tl.maximum(vocab - head, 0) // 8 * 8
    lane = tl.arange(0, 16)
    edge = tl.where(lane < 8, lane, head + length + lane - 8)
    return head, length, edge, ((lane < head) | (lane >= 8)) & (edge < vocab)


@triton.jit
def _body(pointer: tl.tensor, start: tl.tensor) -> tl.tensor:
    return pointer + (start + 7) // 8 * 8


@triton.jit
def _scores(pointer: tl.tensor, mask: tl.tensor, scale: float, cap: float, CAPPED: tl.constexpr) -> tl.tensor:
    scores = read(pointer, mask) * scale
    if CAPPED:
        scores = cap * tanh(scores)
    return scores


@triton.jit
def _label(
    labels_ptr: tl.tensor, mask_ptr: tl.tensor, row: tl.tensor, ignored: int, response: int, SELECTIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A row's place among the labels, whether it has one, its label, and whether that counts.

    Under SELECTIVE each sequence has one more row than labels.
    """
    if SELECTIVE:
        place = row - row // (response + 1)
        exists = row % (response + 1) < response
        label = tl.load(labels_ptr + place, mask=exists, other=0)
        counts = exists
        if mask_ptr is not None:
            counts = tl.load(mask_ptr + place, mask=exists, other=0) != 0
    else:
        place = row
        exists = row >= 0
        label = tl.load(labels_ptr + place)
        counts = label != ignored
    return place, exists, label, counts


@triton.jit
def _row_loss(
    logits_ptr: tl.tensor,
    start: tl.tensor,
    label: tl.tensor,
    vocab: int,
    smoothing: float,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
    SMOOTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The loss, the highest score, and log2 of the sum of exponentials below it. Adding those two would round."""
    _, length, edge, on_edge = _split_row(start, vocab)
    in_range = (label >= 0) & (label < vocab)
    chosen = _scores(logits_ptr + start + label, in_range, scale, cap, CAPPED)
    pivot = tl.where(chosen > LOWEST, chosen, 0.0)
    edge_scores = _scores(logits_ptr + start + edge, on_edge, scale, cap, CAPPED)

    # Each thread keeps a running maximum of its own, so the loop has no barrier.
    VECTOR: tl.constexpr = 128 // logits_ptr.dtype.element_ty.primitive_bitwidth
    offsets = tl.arange(0, BLOCK // VECTOR)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    peaks = tl.full((BLOCK // VECTOR,), LOWEST, tl.float32)
    sums = tl.zeros((BLOCK // VECTOR,), tl.float32)
    spread = tl.zeros((BLOCK // VECTOR,), tl.float32)
    body = _body(logits_ptr, start) + offsets
    for at in steps(0, length, BLOCK):
        inside = offsets < length - at
        scores = _scores(body + at, inside, scale, cap, CAPPED)
        if SMOOTH:
            spread += tl.sum(tl.where(inside, scores - pivot, 0.0), 1)
        scores = tl.where(inside, scores, float("-inf"))
        higher = tl.maximum(peaks, tl.max(scores, 1))
        sums = sums * exp(peaks - higher) + tl.sum(exp(scores - higher[:, None]), 1)
        peaks = higher

    peak = tl.maximum(tl.max(peaks), tl.max(tl.where(on_edge, edge_scores, LOWEST)))
    total = tl.sum(sums * exp(peaks - peak)) + tl.sum(tl.where(on_edge, exp(edge_scores - peak), 0.0))
    # Checking labels on the host would wait for the GPU, so one that is out of range gives NaN.
    log_total = tl.where(in_range, tl.log2(total), float("nan"))
    loss = peak - chosen + log_total * LN_2
    if SMOOTH:
        mean = (tl.sum(spread) + tl.sum(tl.where(on_edge, edge_scores - pivot, 0.0))) / vocab
        loss = (1.0 - smoothing) * loss + smoothing * (peak - pivot + log_total * LN_2 - mean)
    return loss, peak, log_total


@triton.jit
def _write_gradient(
    source: tl.tensor,
    target: tl.tensor,
    is_label: tl.tensor,
    mask: tl.tensor,
    counts: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
    factor: tl.tensor,
    vocab: int,
    smoothing: float,
    scale: float,
    cap: float,
    CAPPED: tl.constexpr,
) -> None:
    scores = _scores(source, mask & counts, scale, cap, CAPPED)
    wanted = tl.where(is_label, 1.0 - smoothing + smoothing / vocab, smoothing / vocab)
    gradient = (tl.exp2((scores - peak) * LOG2_E - log_total) - wanted) * (factor * scale)
    if CAPPED:
        gradient *= (cap - scores) * (cap + scores) * (1.0 / cap)
    write(target, tl.where(counts, gradient, 0.0), mask)


@Kernel
def forward(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    stride: int,
    vocab: int,
    ignored: tl.int64,
    response: tl.int64,
    smoothing: tl.float32,
    scale: tl.float32,
    cap: tl.float32,
    CAPPED: tl.constexpr,
    SMOOTH: tl.constexpr,
    SELECTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Under SELECTIVE it stores the log-probability, which is the loss negated."""
    row = tl.program_id(0).to(tl.int64)
    place, exists, label, counts = _label(labels_ptr, mask_ptr, row, ignored, response, SELECTIVE)
    if counts:
        loss, peak, log_total = _row_loss(
            logits_ptr, row * stride, label, vocab, smoothing, scale, cap, CAPPED, SMOOTH, BLOCK
        )
        tl.store(losses_ptr + place, -loss if SELECTIVE else loss)
    else:
        peak, log_total = 0.0, 0.0
        tl.store(losses_ptr + place, 0.0, mask=exists)
    if stats_ptr is not None:
        tl.store(stats_ptr + 2 * row, peak)
        tl.store(stats_ptr + 2 * row + 1, log_total)


@Kernel
def backward(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    share_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    stride: int,
    vocab: int,
    ignored: tl.int64,
    response: tl.int64,
    upstream_stride: tl.int64,
    smoothing: tl.float32,
    scale: tl.float32,
    cap: tl.float32,
    CAPPED: tl.constexpr,
    SELECTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a block of a row. `stride - vocab` must be a multiple of 8, so both bodies start together."""
    blocks = (vocab + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * BLOCK
    place, exists, label, counts = _label(labels_ptr, mask_ptr, row, ignored, response, SELECTIVE)
    peak = tl.load(stats_ptr + 2 * row)
    log_total = tl.load(stats_ptr + 2 * row + 1)
    factor = read(upstream_ptr + place * upstream_stride, exists)
    if share_ptr is not None:
        factor *= tl.load(share_ptr)
    if SELECTIVE:
        factor = -factor

    head, length, edge, on_edge = _split_row(row * vocab, vocab)
    offsets = at + tl.arange(0, BLOCK)
    _write_gradient(
        _body(logits_ptr, row * stride) + offsets, _body(gradient_ptr, row * vocab) + offsets,
        offsets == label.to(tl.int32) - head, offsets < length, counts, peak, log_total, factor,
        vocab, smoothing, scale, cap, CAPPED,
    )  # fmt: skip
    if at == 0:
        _write_gradient(
            logits_ptr + row * stride + edge, gradient_ptr + row * vocab + edge, edge == label, on_edge, counts,
            peak, log_total, factor, vocab, smoothing, scale, cap, CAPPED,
        )  # fmt: skip


@Kernel
def forward_and_gradient(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    stride: int,
    vocab: int,
    ignored: tl.int64,
    smoothing: tl.float32,
    scale: tl.float32,
    cap: tl.float32,
    CAPPED: tl.constexpr,
    SMOOTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Replaces a temporary's logits by their gradient times `factor`, while the row is still in the L2 cache.

    Any padding up to `stride` is overwritten too.
    """
    row = tl.program_id(0).to(tl.int64)
    start = row * stride
    label = tl.load(labels_ptr + row)
    counts = label != ignored
    factor = tl.load(factor_ptr)
    loss, peak, log_total = _row_loss(logits_ptr, start, label, vocab, smoothing, scale, cap, CAPPED, SMOOTH, BLOCK)
    tl.store(losses_ptr + row, tl.where(counts, loss, 0.0))
    # Every thread reads the label's logit, and one is about to overwrite it.
    tl.debug_barrier()

    last = (stride - 1) // BLOCK * BLOCK
    for back in steps(0, stride, BLOCK):
        # Backwards, so that the most recently read blocks come first.
        offsets = last - back + tl.arange(0, BLOCK)
        at = logits_ptr + start + offsets
        _write_gradient(
            at, at, offsets == label.to(tl.int32), offsets < stride, counts, peak, log_total, factor,
            vocab, smoothing, scale, cap, CAPPED,
        )  # fmt: skip


@Kernel
def reduce(
    labels_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    total_ptr: tl.tensor,
    share_ptr: tl.tensor,
    rows: tl.int64,
    ignored: tl.int64,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program, so the order of the sum is fixed. `share` receives the weight of one row in the total."""
    sums = tl.zeros((BLOCK,), tl.float32)
    counted = tl.zeros((BLOCK,), tl.int32)
    for at in steps(0, rows, BLOCK):
        row = at + tl.arange(0, BLOCK)
        if losses_ptr is not None:
            sums += read(losses_ptr + row, row < rows)
        if MEAN:
            counted += ((tl.load(labels_ptr + row, mask=row < rows, other=0) != ignored) & (row < rows)).to(tl.int32)
    divisor = 1.0
    if MEAN:
        divisor = tl.sum(counted).to(tl.float32)
    if total_ptr is not None:
        tl.store(total_ptr, tl.sum(sums) / divisor)
    if share_ptr is not None:
        tl.store(share_ptr, 1.0 / tl.maximum(divisor, 1.0))


@Kernel
def rescale(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    count: int,
    IN_PLACE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`target = source * factor`. The two may be one buffer under two dtypes; IN_PLACE says that the dtypes agree."""
    factor = 1.0
    if factor_ptr is not None:
        factor = tl.load(factor_ptr)
    if not IN_PLACE or factor != 1.0:
        for at in steps(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0).to(tl.int64) * BLOCK):
            offsets = at + tl.arange(0, BLOCK)
            write(target_ptr + offsets, read(source_ptr + offsets, offsets < count) * factor, offsets < count)
