from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, Use, register_kernel
from popcorn.kernels.linear._products import product_sizes
from popcorn.kernels.norm._quantised import BITNET, NORM_INPUTS, ClearOfTheEdge, quantised_linear

_EPS = 1e-8


@register_kernel(
    formula="int8(rms_norm(x, norm_weight, norm_bias, eps=1e-8)) @ ternary(weight).T + bias",
    inputs=NORM_INPUTS | {"weight": ClearOfTheEdge(), "bias": Parameter(mean=0.0)},
    sizes=product_sizes(("hidden", "out_features"), *BITNET, uses=(Use({"norm_weight": True}, tokens=(16, 4096)),)),
    rows="...",
)
def bit_linear(
    x: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "out_features hidden"],
    bias: Float[Tensor, "out_features"] | None = None,
    norm_weight: Float[Tensor, "hidden"] | None = None,
    norm_bias: Float[Tensor, "hidden"] | None = None,
) -> Float[Tensor, "... out_features"]:
    """BitNet's linear layer. It always normalises `x`, and gradients pass straight through the rounding."""
    return quantised_linear(x, norm_weight, norm_bias, weight, bias, _EPS, centred=False)
