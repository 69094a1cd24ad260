import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.norm import EPS, model_sizes, working_dtype


@register_kernel(
    formula="(x - mean(x)) / sqrt(var(x) + eps) * weight + bias",
    options={"eps": EPS},
    sizes=model_sizes("normalized_shape"),
    rows="...",
    follows_autocast=False,
)
def layer_norm(
    x: Float[Tensor, "... normalized_shape"],
    weight: Float[Tensor, "normalized_shape"],
    bias: Float[Tensor, "normalized_shape"] | None = None,
    eps: float = 1e-6,
) -> Float[Tensor, "... normalized_shape"]:
    """Layer normalisation, with the biased variance."""
    dtype = working_dtype(x, weight, bias)
    shift = None if bias is None else bias.to(dtype)
    return F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), shift, eps).to(x.dtype)
