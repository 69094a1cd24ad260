from typing import Literal

from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.norm import EPS, model_sizes
from popcorn.kernels.norm._fused import gated, normalised


@register_kernel(
    formula="((x - mean(x)) / sqrt(var(x) + eps) * weight + bias) * activation(g)",
    options={"eps": EPS},
    # The value heads of GLA 1.3B, and its whole width.
    sizes=model_sizes("hidden", (512, 2048)),
    rows="...",
    follows_autocast=False,
)
def layer_norm_gated(
    x: Float[Tensor, "... hidden"],
    g: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "hidden"],
    bias: Float[Tensor, "hidden"] | None = None,
    activation: Literal["swish", "sigmoid"] = "swish",
    eps: float = 1e-6,
) -> Float[Tensor, "... hidden"]:
    """A layer norm, then a gate."""
    return gated(normalised(x, weight, bias, eps, centred=True), g, activation).to(x.dtype)
