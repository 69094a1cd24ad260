"""FLA's norms, alone or before a gate."""

from typing import Any

import torch
from torch import Tensor

from fla.modules.norm import fused_norm_gate, layernorm
from fla.modules.norm.l2norm import l2norm
from popcorn.kernels._adapting import first_order, library_call


@library_call
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    return first_order(layernorm.rms_norm(x, weight, bias, eps=float(eps)))


@library_call
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    return first_order(layernorm.layer_norm(x, weight, bias, eps=float(eps)))


@library_call
def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float) -> Any:
    return first_order(layernorm.group_norm(x, weight, bias, eps=float(eps), num_groups=num_groups))


@library_call
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    dtype = torch.promote_types(x.dtype, residual.dtype)
    scale = weight.float() + offset if offset else weight
    y, total = layernorm.rms_norm(x.to(dtype), scale, None, residual.to(dtype), float(eps), prenorm=True)
    return first_order(y), total


@library_call
def l2_norm(x: Tensor, eps: float) -> Any:
    return first_order(l2norm(x, float(eps)))


@library_call
def rms_norm_gated(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Any:
    return first_order(fused_norm_gate.rms_norm_gated(x, g, weight, bias, activation, eps=float(eps)))


@library_call
def layer_norm_gated(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Any:
    return first_order(fused_norm_gate.layer_norm_gated(x, g, weight, bias, activation, eps=float(eps)))
