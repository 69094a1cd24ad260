from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.activation._sizes import pointwise_sizes


@register_kernel(
    formula="1 / (1 + exp(-x))",
    # The receptance of RWKV-6 1.6B and 7B.
    sizes=pointwise_sizes(2048, 4096),
    rows="...",
    follows_autocast=False,
)
def sigmoid(x: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    """The logistic function."""
    return x.sigmoid()
