"""Losses over a vocabulary. Each returns float32 (float64 for float64 inputs)."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import Free, Labels, Switch, Use
from popcorn.kernels._precision import widened

POSITIVE = sys.float_info.min
LABELS = Labels("vocab", ignored="ignore_index")
OPTIONS = {
    "ignore_index": Free(probe=0),
    "label_smoothing": Switch(off=0.0, on=0.1, probe=0.3, low=0.0, high=1.0),
    "softcap": Switch(off=None, on=30.0, probe=2.5, low=POSITIVE),
}
# Llama 3, Llama 2, GPT-2, Gemma 3.
VOCABULARIES = (128256, 32000, 50257, 262144)
# With and without Gemma 2's soft cap, at a vocabulary of each class.
USES = [Use({"softcap": cap}, mixed_at=("aligned", "wide", "odd", "wide-odd")) for cap in (None, 30.0)]


def loss_of_logits(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None
) -> Tensor:
    scores = widened(logits).reshape(labels.numel(), logits.shape[-1])
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    loss = F.cross_entropy(
        scores, labels.flatten().long(), ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )
    return loss.view(labels.shape) if reduction == "none" else loss
