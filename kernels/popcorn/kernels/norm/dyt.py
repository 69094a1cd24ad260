from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, Sizes, register_kernel
from popcorn.kernels._precision import widened


@register_kernel(
    formula="tanh(alpha * x) * gamma + beta",
    inputs={"alpha": Parameter(mean=0.5, std=0.1)},
    sizes=Sizes(
        # LLaMA 7B, ViT-B.
        models=[{"hidden": 4096}, {"hidden": 768}],
        checks={"long": {"hidden": 328}, "many": {"hidden": 328}, **dict.fromkeys(("wide", "wide-odd", "widest"))},
    ),
    rows="...",
    follows_autocast=False,
)
def dyt(
    x: Float[Tensor, "... hidden"],
    alpha: Float[Tensor, "1"],
    gamma: Float[Tensor, "hidden"],
    beta: Float[Tensor, "hidden"] | None = None,
) -> Float[Tensor, "... hidden"]:
    """Dynamic tanh, which stands in for a norm and needs no statistics."""
    y = (widened(x) * alpha).tanh() * gamma
    return (y if beta is None else y + beta).to(x.dtype)
