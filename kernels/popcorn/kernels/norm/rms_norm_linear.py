from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._products import projected
from popcorn.kernels.norm._fused import NO_NORM_BIAS, norm_then_linear, normalised


@register_kernel(
    formula="rms_norm(x, norm_weight, norm_bias) @ linear_weight.T + linear_bias",
    # The attention input of Llama 3 8B, and HGRN2 1.3B's output projection.
    **norm_then_linear((4096, 6144), (2048, 2048), uses=(NO_NORM_BIAS,)),
)
def rms_norm_linear(
    x: Float[Tensor, "... hidden"],
    norm_weight: Float[Tensor, "hidden"],
    norm_bias: Float[Tensor, "hidden"] | None,
    linear_weight: Float[Tensor, "out_features hidden"],
    linear_bias: Float[Tensor, "out_features"] | None = None,
    eps: float = 1e-6,
) -> Float[Tensor, "... out_features"]:
    """An RMS norm, then a linear layer."""
    y = normalised(x, norm_weight, norm_bias, eps, centred=False)
    return projected(y.to(x.dtype), linear_weight, linear_bias)
