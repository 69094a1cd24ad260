"""A language model's head and loss, without the full logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import ArgumentError
from popcorn.declare.spec import HUGE
from popcorn.kernels import cross_entropy, linear_cross_entropy
from popcorn.nn.chunks import chunks_of, recomputed
from popcorn.nn.logprobs import linear_logprobs
from popcorn.nn.operand import operand


def _check(label_smoothing: float, softcap: float | None) -> None:
    if not 0 <= label_smoothing <= 1 or (softcap is not None and not softcap > 0):
        raise ArgumentError(f"expected 0 <= label_smoothing <= 1 and softcap > 0, got {label_smoothing}, {softcap}")


def chunked_loss(
    head: Callable[[Tensor], Tensor] | None,
    vocab: int,
    x: Tensor,
    labels: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
    *linear: Tensor,
) -> Tensor:
    """The mean or summed loss of `F.linear(head(x), *linear)`, where either step may be absent, in chunks of rows.

    The backward computes all that follows `head` again. `head` itself may have changed by then, so its result is held.
    """

    def losses(rows: Tensor, targets: Tensor, *weights: Tensor) -> Any:
        logits = F.linear(rows, *weights) if weights else rows
        return cross_entropy.reference(logits, targets, ignore_index, label_smoothing, "none", softcap)

    def chunk_losses(rows: Tensor, targets: Tensor) -> Any:
        return recomputed(losses, rows if head is None else head(rows), targets, *linear)

    # Dynamo also needs these numbers read here, outside the checkpoint.
    _check(label_smoothing, softcap)
    each = torch.cat([chunk_losses(*chunk) for chunk in chunks_of(x, labels, vocab, ignore_index)])
    return each.sum() / (labels != ignore_index).sum() if reduction == "mean" else each.sum()


def _each_tokens_loss(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, ignored: int, smoothing: float, cap: float | None
) -> Tensor:
    _check(smoothing, cap)
    if not smoothing:
        chosen: Tensor = linear_logprobs(x, weight, labels, bias, ignored, softcap=cap)
        return -chosen
    chosen, _, _, mean, logsumexp = linear_logprobs(x, weight, labels, bias, ignored, softcap=cap, return_stats=True)
    spread = (logsumexp - mean).where(labels != ignored, 0.0)
    losses: Tensor = smoothing * spread - (1 - smoothing) * chosen
    return losses


def _chunked_linear(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    linear = [operand(each.to(dtype)) for each in (weight, bias) if each is not None]
    return chunked_loss(None, weight.shape[0], x.to(dtype), labels, *options, *linear)


def _without_kernel(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if labels.numel() < 2 or labels.numel() * weight.shape[0] <= HUGE:
        return _chunked_linear(x, weight, labels, bias, *options)
    # Few kernels have evidence past 2^31 logits, but one may be admitted for each half.
    ignored, smoothing, _, softcap = options
    rows, targets, half = x.reshape(labels.numel(), x.shape[-1]), labels.flatten(), labels.numel() // 2
    first = linear_loss(rows[:half], weight, targets[:half], bias, ignored, smoothing, "sum", softcap)
    second = linear_loss(rows[half:], weight, targets[half:], bias, ignored, smoothing, "sum", softcap)
    counted: Tensor = (labels != ignored).sum()
    return (first + second) / counted


def linear_loss(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
) -> Tensor:
    """The best admitted fused kernel, or else the reference in chunks."""
    if reduction == "none":
        return _each_tokens_loss(x, weight, labels, bias, ignore_index, label_smoothing, softcap)
    # Asking for the mean alone lets one set of evidence serve both reductions.
    mean: Tensor = linear_cross_entropy.lean(
        x, weight, labels, bias, ignore_index, label_smoothing, "mean", softcap, otherwise=_without_kernel
    )
    if reduction == "mean":
        return mean
    counted = (labels != ignore_index).sum()
    return mean.where(counted > 0, 0.0) * counted


class LinearCrossEntropyLoss(torch.nn.Module):
    """A linear layer, `linear`, and the cross entropy of its output. To tie it, assign `linear.weight`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ArgumentError(f"argument 'reduction': expected one of 'mean', 'sum', 'none', got {reduction!r}")
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.reduction, self.label_smoothing, self.softcap = reduction, label_smoothing, softcap
        self.ignore_index = -100 if ignore_index is None else ignore_index

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        options = (self.ignore_index, self.label_smoothing, self.reduction, self.softcap)
        return linear_loss(input, self.linear.weight, target, self.linear.bias, *options)
