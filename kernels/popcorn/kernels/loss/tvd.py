from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.loss._divergence import SIZES, Distribution, Reduction, Target, reduced


def _first_rows_agree(arguments: Arguments) -> Arguments:
    p, q = arguments["p"].clone(), arguments["q"].clone()
    p[0] = q[0] = 0.5 ** p.shape[1].bit_length()
    return {"p": p, "q": q}


@register_kernel(
    formula="|p - q| / 2",
    inputs={"p": Distribution(log=False), "q": Target(log=False)},
    hard_values={"p equals q in one row": _first_rows_agree},
    sizes=SIZES,
    follows_autocast=False,
)
def tvd(
    p: Float[Tensor, "tokens vocab"], q: Float[Tensor, "tokens vocab"], reduction: Reduction = "mean"
) -> Float[Tensor, "..."]:
    """Total variation distance between probabilities. "mean" is over all elements, and "batchmean" over tokens."""
    return reduced((widened(p) - widened(q)).abs() / 2, reduction)
