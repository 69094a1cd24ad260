"""QuACK's softmax and cross entropy."""

from typing import Any

from torch import Tensor

import quack
from popcorn.backends.quack.gradients import guarded
from popcorn.kernels._adapting import dense, library_call


@library_call
def softmax(x: Tensor) -> Any:
    return guarded(quack.softmax(dense(x).view(-1, x.shape[-1]))).view(x.shape)


@library_call
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None
) -> Any:
    rows, targets = dense(logits).view(-1, logits.shape[-1]), dense(labels.long()).view(-1)
    losses = guarded(quack.cross_entropy(rows, targets, ignore_index=int(ignore_index), reduction="none"))
    if reduction == "none":
        return losses.view(labels.shape)
    # Masking again keeps the gradient finite when the mean is over no labels.
    counted = targets != ignore_index
    return losses.sum() if reduction == "sum" else losses.where(counted, 0.0).sum() / counted.sum()
