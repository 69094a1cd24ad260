from typing import Literal

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Projection, Sizes, register_kernel
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened
from popcorn.kernels.linear._products import projected
from popcorn.kernels.loss._teacher import TeacherHead, TeacherStates


def _heads(hidden: int, target_hidden: int, vocab: int) -> dict[str, int]:
    return {"hidden": hidden, "target_hidden": target_hidden, "vocab": vocab}


@register_kernel(
    formula="sum(p * (log(p) - log_softmax(x @ weight.T))) / tokens, p = softmax(target_x @ target_weight.T)",
    inputs={"target_x": TeacherStates(), "weight": Projection(gain=2.0), "target_weight": TeacherHead(gain=2.0)},
    sizes=Sizes(
        # Llama 3.2 1B taught by Llama 3.1 8B, and TinyLlama by Llama 2 7B.
        models=[_heads(2048, 4096, 128256), _heads(2048, 4096, 32000)],
        checks={
            "aligned": _heads(40, 56, 328),
            "odd": _heads(17, 19, 23),
            "long": _heads(24, 40, 136),
            "wide": _heads(8, 16, 102400),
            "many": _heads(16, 24, 64),
            "far": {"tokens": FAR},
            **dict.fromkeys(("broad", "wide-odd", "widest")),
        },
        scratch=("tokens", "vocab"),
        # Every token counts towards the loss, so the judge cannot sample them, and float64 must hold all the logits.
        tokens=(16, 256, 2048),
    ),
    widths=("hidden", "target_hidden", "vocab"),
)
def linear_kl_div(
    x: Float[Tensor, "tokens hidden"],
    target_x: Float[Tensor, "tokens target_hidden"],
    weight: Float[Tensor, "vocab hidden"],
    target_weight: Float[Tensor, "vocab target_hidden"],
    reduction: Literal["batchmean"] = "batchmean",
) -> Float[Tensor, ""]:
    """The heads of a student and its target, and KL(target || student) per token. The products follow autocast."""
    student = widened(projected(x, weight, None)).log_softmax(-1)
    target = widened(projected(target_x, target_weight, None)).log_softmax(-1)
    return F.kl_div(student, target, reduction=reduction, log_target=True)
