"""A language model's head and loss, without the full logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from popcorn import ArgumentError
from popcorn.declare.spec import HUGE
from popcorn.kernels import cross_entropy, linear_cross_entropy
from popcorn.nn.operand import operand

USUAL_CHUNKS = 8
# The logits in a chunk: a small one is not worth its calls, and a large one takes gigabytes.
SMALL_CHUNK, LARGE_CHUNK = 2**22, 2**28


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
    """The loss of `F.linear(head(x), *linear)`, where either step may be absent, a chunk of rows at a time.

    The backward computes all that follows `head` again. `head` itself may have changed by then, so its result is held.
    """

    def losses(rows: Tensor, targets: Tensor, *weights: Tensor) -> Any:
        logits = F.linear(rows, *weights) if weights else rows
        return cross_entropy.reference(logits, targets, ignore_index, label_smoothing, "none", softcap)

    def chunk_losses(rows: Tensor, targets: Tensor) -> Any:
        inputs = (rows if head is None else head(rows), targets, *linear)
        return checkpoint(losses, *inputs, use_reentrant=False) if torch.is_grad_enabled() else losses(*inputs)

    # Dynamo also needs these numbers read here, outside the checkpoint.
    if not 0 <= label_smoothing <= 1 or (softcap is not None and not softcap > 0):
        raise ArgumentError(f"expected 0 <= label_smoothing <= 1 and softcap > 0, got {label_smoothing}, {softcap}")
    if x.shape[:-1] != labels.shape:
        raise ArgumentError(f"expected labels of shape {list(x.shape[:-1])}, like the input, got {list(labels.shape)}")
    rows, targets = x.reshape(labels.numel(), x.shape[-1]), labels.flatten()
    count = USUAL_CHUNKS
    if not torch.compiler.is_compiling():
        logits = len(rows) * vocab
        count = max(2, min(count, logits // SMALL_CHUNK), logits // LARGE_CHUNK)
        chunks = list(zip(rows.tensor_split(count), targets.tensor_split(count), strict=True))
    else:
        # Equal chunks, so that one graph serves every length.
        size = (rows.shape[0] + count - 1) // count + 1
        spare = size * count - rows.shape[0]
        rows, targets = F.pad(rows, (0, 0, 0, spare)), F.pad(targets, (0, spare), value=ignore_index)
        chunks = list(zip(rows.unflatten(0, (count, size)), targets.unflatten(0, (count, size)), strict=True))
    each = torch.cat([chunk_losses(*chunk) for chunk in chunks])
    if reduction == "none":
        return each[: labels.numel()].view(labels.shape)
    return each.sum() / (labels != ignore_index).sum() if reduction == "mean" else each.sum()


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
        return _chunked_linear(x, weight, labels, bias, ignore_index, label_smoothing, reduction, softcap)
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
