"""Unsloth's cross entropy."""

from typing import Any

from torch import Tensor

from popcorn.kernels._adapting import first_order, library_call
from unsloth.kernels.cross_entropy_loss import Fast_CrossEntropyLoss

# The kernels know no other.
_IGNORED = -100


@library_call
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None
) -> Any:
    targets = labels.reshape(-1).long()
    if ignore_index != _IGNORED:
        targets = targets.masked_fill(targets == ignore_index, _IGNORED)
    cap = 0 if softcap is None else float(softcap)
    losses = first_order(Fast_CrossEntropyLoss.apply(logits.reshape(-1, logits.shape[-1]), targets, cap))
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / (targets != _IGNORED).sum()
