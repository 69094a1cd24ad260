from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.norm._fused import NO_NORM_BIAS
from popcorn.kernels.norm._quantised import norm_then_quantised_linear, quantised_linear


@register_kernel(
    formula="int8(rms_norm(x, norm_weight, norm_bias)) @ ternary(linear_weight).T + linear_bias",
    **norm_then_quantised_linear(uses=(NO_NORM_BIAS,)),
)
def rms_norm_linear_quant(
    x: Float[Tensor, "... hidden"],
    norm_weight: Float[Tensor, "hidden"],
    norm_bias: Float[Tensor, "hidden"] | None,
    linear_weight: Float[Tensor, "out_features hidden"],
    linear_bias: Float[Tensor, "out_features"] | None = None,
    eps: float = 1e-6,
) -> Float[Tensor, "... out_features"]:
    """An RMS norm, then BitNet's linear layer. Gradients pass straight through the rounding."""
    return quantised_linear(x, norm_weight, norm_bias, linear_weight, linear_bias, eps, centred=False)
