from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.loss._divergence import BETA, ENDS_OF_BETA, SIZES, Distribution, Target, jensen_shannon


@register_kernel(
    formula="mean(beta * KL(q || m) + (1 - beta) * KL(p || m)), m = beta * q + (1 - beta) * p",
    inputs={"log_p": Distribution(log=True), "log_q": Target(log=True)},
    options={"beta": BETA},
    hard_values=ENDS_OF_BETA,
    sizes=SIZES,
    follows_autocast=False,
)
def jsd(
    log_p: Float[Tensor, "tokens vocab"], log_q: Float[Tensor, "tokens vocab"], beta: float = 0.5
) -> Float[Tensor, ""]:
    """Jensen-Shannon divergence of a student p and a teacher q. `beta` 0 gives KL(q || p), and 1 gives KL(p || q)."""
    return jensen_shannon(widened(log_p), widened(log_q), beta)
