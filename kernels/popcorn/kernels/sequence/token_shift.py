import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear_attention._rwkv import OVER_HIDDEN


@register_kernel(formula="o_t = x_{t-1} - x_t", **OVER_HIDDEN)
def token_shift(x: Float[Tensor, "batch seq hidden"]) -> Float[Tensor, "batch seq hidden"]:
    """RWKV's step from each token back to the one before it. Before the first token come zeros."""
    return F.pad(x, (0, 0, 1, 0))[:, :-1] - x
