import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.activation import MLP_SIZES


@register_kernel(formula="silu(a) * b", sizes=MLP_SIZES, rows="...", follows_autocast=False)
def swiglu(a: Float[Tensor, "... hidden"], b: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    """The gate of a SwiGLU MLP."""
    return F.silu(a) * b
