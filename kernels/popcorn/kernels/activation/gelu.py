from typing import Literal

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Use, register_kernel
from popcorn.kernels.activation._sizes import pointwise_sizes


@register_kernel(
    formula="x * (1 + erf(x / sqrt(2))) / 2, or x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2",
    # The MLPs of BERT base and GPT-2, and of Pythia 6.9B. GPT-2 uses the approximation.
    sizes=pointwise_sizes(3072, 16384, uses=(Use({"approximate": "tanh"}, tokens=(16, 4096), far={}),)),
    rows="...",
    follows_autocast=False,
)
def gelu(x: Float[Tensor, "... hidden"], approximate: Literal["none", "tanh"] = "none") -> Float[Tensor, "... hidden"]:
    """The Gaussian error linear unit."""
    return F.gelu(x, approximate=approximate)
