from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.activation._sizes import pointwise_sizes


@register_kernel(
    formula="max(x, 0)^2",
    # The MLPs of RWKV-7 1.5B and Nemotron-4 15B.
    sizes=pointwise_sizes(8192, 24576),
    rows="...",
    follows_autocast=False,
)
def sqrelu(x: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    """Squared ReLU."""
    positive = x.relu()
    # Under a GPU's autocast, `square` would return float32.
    return positive * positive
