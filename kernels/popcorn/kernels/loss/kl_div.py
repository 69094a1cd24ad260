import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import POSITIVE
from popcorn.kernels.loss._divergence import SIZES, Distribution, Reduction, Target, reduced


def _certain_target(arguments: Arguments) -> Arguments:
    target = torch.full_like(arguments["target"], -1e4 if arguments["log_target"] else 0.0)
    target[:, -1] = 0.0 if arguments["log_target"] else 1.0
    return {"target": target}


@register_kernel(
    formula="t * (log(max(t, eps)) - x), for t = target; exp(target) * (target - x) with log_target",
    inputs={"x": Distribution(log=True), "target": Target(log="log_target")},
    options={"eps": Free(probe=0.01, low=POSITIVE)},
    hard_values={"a one-hot target": _certain_target},
    sizes=SIZES,
    follows_autocast=False,
)
def kl_div(
    x: Float[Tensor, "tokens vocab"],
    target: Float[Tensor, "tokens vocab"],
    reduction: Reduction = "mean",
    log_target: bool = False,
    eps: float = 1e-10,
) -> Float[Tensor, "..."]:
    """KL(target || exp(x)). As in torch, "mean" is over all elements, and "batchmean" over tokens."""
    t = widened(target)
    probability, log_probability = (t.exp(), t) if log_target else (t, t.clamp_min(eps).log())
    return reduced(probability * (log_probability - widened(x)), reduction)
