"""Liger's norms. "gemma" casting keeps the arithmetic in float32; `in_place` would overwrite the incoming gradient."""

from typing import Any

import torch
from liger_kernel.ops.dyt import LigerDyTFunction
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
from liger_kernel.ops.group_norm import LigerGroupNormFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.poly_norm import LigerPolyNormFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from torch import Tensor

from popcorn.kernels._adapting import first_order, library_call


@library_call
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    y = first_order(LigerRMSNormFunction.apply(x, weight, float(eps), 0.0, "gemma", False, None))
    return y if bias is None else (y + bias).to(x.dtype)


@library_call
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    shift = torch.zeros_like(weight) if bias is None else bias
    return first_order(LigerLayerNormFunction.apply(x, weight, shift, float(eps)))


@library_call
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    dtype = torch.promote_types(x.dtype, residual.dtype)
    y, total = LigerFusedAddRMSNormFunction.apply(
        x.to(dtype), residual.to(dtype), weight, float(eps), float(offset), "gemma", False
    )
    return first_order(y), total


@library_call
def group_norm(x: Tensor, weight: Tensor, bias: Tensor | None, num_groups: int, eps: float) -> Any:
    # Liger adds each token's share to these gradients in their own dtype, so half precision would drift.
    scale = weight.float()
    shift = torch.zeros_like(scale) if bias is None else bias.float()
    return first_order(LigerGroupNormFunction.apply(x, scale, shift, len(weight), num_groups, float(eps)))


@library_call
def dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Any:
    return first_order(LigerDyTFunction.apply(x, alpha, gamma, beta))


@library_call
def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    return first_order(LigerPolyNormFunction.apply(x, weight, bias, float(eps), False))
