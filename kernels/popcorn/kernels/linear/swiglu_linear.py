import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, Projection, register_kernel
from popcorn.kernels.linear._products import product_sizes, projected


@register_kernel(
    formula="(silu(x) * y) @ weight.T + bias",
    inputs={"weight": Projection(), "bias": Parameter(mean=0.0)},
    # The MLPs of Llama 3 8B and Llama 3.2 1B.
    sizes=product_sizes(("hidden", "out_features"), (14336, 4096), (8192, 2048)),
    rows="...",
)
def swiglu_linear(
    x: Float[Tensor, "... hidden"],
    y: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "out_features hidden"],
    bias: Float[Tensor, "out_features"] | None = None,
) -> Float[Tensor, "... out_features"]:
    """The gate of a SwiGLU MLP, then its down projection."""
    return projected((F.silu(x) * y).to(x.dtype), weight, bias)
