"""Unsloth's norms."""

from typing import Any

from torch import Tensor

from popcorn.kernels._adapting import first_order, library_call
from unsloth.kernels.layernorm import Fast_Layernorm
from unsloth.kernels.rms_layernorm import Fast_RMS_Layernorm


@library_call
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    y = first_order(Fast_RMS_Layernorm.apply(x, weight, float(eps)))
    return y if bias is None else (y + bias).to(x.dtype)


@library_call
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    return first_order(Fast_Layernorm.apply(x, weight, bias, float(eps)))
