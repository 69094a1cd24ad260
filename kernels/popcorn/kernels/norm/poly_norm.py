from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.norm import EPS


@register_kernel(
    formula="weight[0] * n(x^3) + weight[1] * n(x^2) + weight[2] * n(x) + bias, n(u) = u / sqrt(mean(u^2) + eps)",
    options={"eps": EPS},
    # It is an MLP's activation: the MLPs of Motif 2.6B and Llama 3 8B.
    sizes=Sizes(models=[{"hidden": 8192}, {"hidden": 14336}], checks=dict.fromkeys(("wide", "wide-odd", "widest"))),
    rows="...",
    follows_autocast=False,
)
def poly_norm(
    x: Float[Tensor, "... hidden"], weight: Float[Tensor, "3"], bias: Float[Tensor, ""], eps: float = 1e-6
) -> Float[Tensor, "... hidden"]:
    """A learned mix of the first three powers of `x`, each normalised by its root mean square."""

    def normalised(u: Tensor) -> Tensor:
        return u * (u.square().mean(-1, keepdim=True) + eps).rsqrt()

    z = widened(x)
    y = weight[0] * normalised(z**3) + weight[1] * normalised(z**2) + weight[2] * normalised(z) + bias
    return y.to(x.dtype)
