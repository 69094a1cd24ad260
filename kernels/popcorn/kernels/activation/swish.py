import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.activation._sizes import pointwise_sizes


@register_kernel(
    formula="x * sigmoid(x)",
    # Llama 3 8B's MLP, and Mamba 2.8B's inner width.
    sizes=pointwise_sizes(14336, 5120),
    rows="...",
    follows_autocast=False,
)
def swish(x: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    """Swish, which torch calls SiLU."""
    return F.silu(x)
