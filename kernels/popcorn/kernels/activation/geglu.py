import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.activation import MLP_SIZES


@register_kernel(formula="gelu_tanh(a) * b", sizes=MLP_SIZES, rows="...", follows_autocast=False)
def geglu(a: Float[Tensor, "... hidden"], b: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    """The gate of a GeGLU MLP, with the tanh approximation of GELU."""
    return F.gelu(a, approximate="tanh") * b
