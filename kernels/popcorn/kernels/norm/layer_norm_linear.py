from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._products import projected
from popcorn.kernels.norm._fused import norm_then_linear, normalised


@register_kernel(
    formula="layer_norm(x, norm_weight, norm_bias) @ linear_weight.T + linear_bias",
    # The attention inputs of GPT-2 and Pythia 6.9B.
    **norm_then_linear((768, 2304), (4096, 12288)),
)
def layer_norm_linear(
    x: Float[Tensor, "... hidden"],
    norm_weight: Float[Tensor, "hidden"],
    norm_bias: Float[Tensor, "hidden"] | None,
    linear_weight: Float[Tensor, "out_features hidden"],
    linear_bias: Float[Tensor, "out_features"] | None = None,
    eps: float = 1e-6,
) -> Float[Tensor, "... out_features"]:
    """A layer norm, then a linear layer."""
    y = normalised(x, norm_weight, norm_bias, eps, centred=True)
    return projected(y.to(x.dtype), linear_weight, linear_bias)
