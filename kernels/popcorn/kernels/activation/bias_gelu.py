import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.activation._sizes import pointwise_sizes


@register_kernel(
    formula="gelu_tanh(x + bias)",
    inputs={"bias": Parameter(mean=0.0)},
    # The MLPs of GPT-2 and BLOOM 7B.
    sizes=pointwise_sizes(3072, 16384),
    rows="...",
    follows_autocast=False,
)
def bias_gelu(x: Float[Tensor, "... hidden"], bias: Float[Tensor, "hidden"]) -> Float[Tensor, "... hidden"]:
    """A bias, then the tanh approximation of GELU, in the dtype of `x`."""
    return F.gelu(widened(x) + bias, approximate="tanh").to(x.dtype)
