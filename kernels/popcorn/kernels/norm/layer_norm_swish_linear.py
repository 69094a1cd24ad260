from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._products import projected
from popcorn.kernels.norm._fused import gated, norm_then_linear, normalised


@register_kernel(
    formula="(layer_norm(x, norm_weight, norm_bias) * silu(g)) @ linear_weight.T + linear_bias",
    # The output projection of HGRN 1.3B, and that of Mamba-2 2.7B.
    **norm_then_linear((2048, 2048), (5120, 2560)),
)
def layer_norm_swish_linear(
    x: Float[Tensor, "... hidden"],
    g: Float[Tensor, "... hidden"],
    norm_weight: Float[Tensor, "hidden"],
    norm_bias: Float[Tensor, "hidden"] | None,
    linear_weight: Float[Tensor, "out_features hidden"],
    linear_bias: Float[Tensor, "out_features"] | None = None,
    eps: float = 1e-6,
) -> Float[Tensor, "... out_features"]:
    """A layer norm, a swish gate, then a linear layer."""
    y = gated(normalised(x, norm_weight, norm_bias, eps, centred=True), g)
    return projected(y.to(x.dtype), linear_weight, linear_bias)
