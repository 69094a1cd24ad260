from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Parameter, Projection, Sizes, register_kernel
from popcorn.kernels.loss import LABELS, OPTIONS, USES, loss_of_logits


def _head(hidden: int, vocab: int) -> dict[str, int]:
    return {"hidden": hidden, "vocab": vocab}


@register_kernel(
    formula="cross_entropy(x @ weight.T + bias, labels)",
    inputs={"weight": Projection(gain=2.0), "labels": LABELS, "bias": Parameter(mean=0.0)},
    options=OPTIONS,
    sizes=Sizes(
        # Llama 3 8B, GPT-2, Llama 2 7B, Gemma 3 1B.
        models=[_head(4096, 128256), _head(768, 50257), _head(4096, 32000), _head(1152, 262144)],
        checks={
            "aligned": _head(40, 328),
            "odd": _head(40, 17),
            "long": _head(24, 136),
            "broad": _head(17, 1031),
            "wide": _head(8, 102400),
            "wide-odd": _head(8, 65537),
            "widest": None,
            "many": _head(16, 64),
        },
        scratch=("...", "vocab"),
        uses=USES,
    ),
    rows="...",
)
def linear_cross_entropy(
    x: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "vocab hidden"],
    labels: Int[Tensor, "..."],
    bias: Float[Tensor, "vocab"] | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Literal["mean", "sum"] = "mean",
    softcap: float | None = None,
) -> Float[Tensor, ""]:
    """A language model's head and its loss. The product follows autocast, like `torch.nn.Linear`."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    logits = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return loss_of_logits(logits, labels, ignore_index, label_smoothing, reduction, softcap)
