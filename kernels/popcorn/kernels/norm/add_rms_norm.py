import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, Use, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.norm import EPS, model_sizes, working_dtype


@register_kernel(
    formula="h = x + residual; (h / sqrt(mean(h^2) + eps) * (offset + weight), h)",
    options={"eps": EPS, "offset": Free(probe=1.0)},
    sizes=model_sizes("hidden", uses=[Use({}, mixed_at=("aligned",), projected=("x",))]),
    rows="...",
    follows_autocast=False,
)
def add_rms_norm(
    x: Float[Tensor, "... hidden"],
    residual: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "hidden"],
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Float[Tensor, "... hidden"], Float[Tensor, "... hidden"]]:
    """A residual add, then its RMS norm. Returns the norm and the sum, both in the sum's dtype."""
    total = x + residual
    scale = widened(weight) + offset if offset else weight
    dtype = working_dtype(total, scale)
    return F.rms_norm(total.to(dtype), list(weight.shape), scale.to(dtype), eps).to(total.dtype), total
