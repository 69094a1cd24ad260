from typing import Literal

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.norm import EPS, model_sizes, working_dtype


@register_kernel(
    formula="(x / sqrt(mean(x^2) + eps) * weight + bias) * activation(g)",
    options={"eps": EPS},
    # Mamba-2 2.7B's inner width, and the head of a gated delta net.
    sizes=model_sizes("hidden", (5120, 128, 2048)),
    rows="...",
    follows_autocast=False,
)
def rms_norm_gated(
    x: Float[Tensor, "... hidden"],
    g: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "hidden"],
    bias: Float[Tensor, "hidden"] | None = None,
    activation: Literal["swish", "sigmoid"] = "swish",
    eps: float = 1e-6,
) -> Float[Tensor, "... hidden"]:
    """An RMS norm, then a gate."""
    dtype = working_dtype(x, g, weight, bias)
    y = F.rms_norm(x.to(dtype), list(weight.shape), weight.to(dtype), eps)
    gate = F.silu(g.to(dtype)) if activation == "swish" else g.to(dtype).sigmoid()
    return ((y if bias is None else y + bias) * gate).to(x.dtype)
