from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Logits, Sizes, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels.loss import LABELS, OPTIONS, USES, VOCABULARIES, loss_of_logits


def _certain_row(arguments: Arguments) -> Arguments:
    logits = arguments["logits"].clone(memory_format=torch.contiguous_format)
    label = arguments["labels"].flatten()[0].clamp(0, logits.shape[-1] - 1)
    logits.view(-1, logits.shape[-1])[0].fill_(-torch.inf)[label] = 1.0
    return {"logits": logits}


@register_kernel(
    formula="-(1 - s) * log_softmax(z)[label] - s * mean(log_softmax(z)), z = softcap * tanh(logits / softcap)",
    inputs={"logits": Logits(), "labels": LABELS},
    options=OPTIONS,
    hard_values={"a row of -inf but for its label": _certain_row},
    sizes=Sizes(models=[{"vocab": size} for size in VOCABULARIES], checks={"long": {"vocab": 584}}, uses=USES),
    rows="...",
    follows_autocast=False,
)
def cross_entropy(
    logits: Float[Tensor, "... vocab"],
    labels: Int[Tensor, "..."],
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    softcap: float | None = None,
) -> Float[Tensor, "..."]:
    """Cross entropy with classes on the last axis. As in torch, the mean over no labels is NaN, with zero gradient."""
    return loss_of_logits(logits, labels, ignore_index, label_smoothing, reduction, softcap)
