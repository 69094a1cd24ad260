import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, register_kernel
from popcorn.kernels.activation._sizes import pointwise_sizes
from popcorn.kernels.loss import POSITIVE


@register_kernel(
    formula="log(sigmoid(x)) / temperature",
    options={"temperature": Free(probe=16.0, low=POSITIVE)},
    # The forget gates of GLA 1.3B and HGRN2 1.3B.
    sizes=pointwise_sizes(1024, 2048),
    rows="...",
    follows_autocast=False,
)
def log_sigmoid(x: Float[Tensor, "... hidden"], temperature: float = 1.0) -> Float[Tensor, "... hidden"]:
    """A forget gate in log space. The temperature divides the result, not `x`."""
    return F.logsigmoid(x) / temperature
