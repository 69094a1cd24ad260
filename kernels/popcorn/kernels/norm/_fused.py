"""What the norms that are followed by a gate or a linear layer share. The linear layer follows autocast."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from popcorn import Parameter, Projection, Use
from popcorn.kernels.linear._products import product_sizes
from popcorn.kernels.norm import EPS, working_dtype

LINEAR_INPUTS = {"linear_weight": Projection(), "linear_bias": Parameter(mean=0.0)}
NO_NORM_BIAS = Use({"norm_bias": False}, tokens=(16, 4096))


def norm_then_linear(*models: tuple[int, int], uses: tuple[Use, ...] = ()) -> dict[str, Any]:
    """The declaration of such an op, for models' `hidden` and `out_features`."""
    sizes = product_sizes(("hidden", "out_features"), *models, uses=uses)
    return {"inputs": LINEAR_INPUTS, "options": {"eps": EPS}, "sizes": sizes, "rows": "..."}


def normalised(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """A layer norm if `centred`, else an RMS norm, left in the dtype of its arithmetic."""
    dtype = working_dtype(x, weight, bias)
    scale, shift = (None if each is None else each.to(dtype) for each in (weight, bias))
    if centred:
        return F.layer_norm(x.to(dtype), x.shape[-1:], scale, shift, eps)
    y = F.rms_norm(x.to(dtype), [x.shape[-1]], scale, eps)
    return y if shift is None else y + shift


def gated(y: Tensor, g: Tensor, activation: str = "swish") -> Tensor:
    g = g.to(working_dtype(y, g))
    return y * (F.silu(g) if activation == "swish" else g.sigmoid())
