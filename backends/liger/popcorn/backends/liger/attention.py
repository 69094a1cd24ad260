"""Liger's attention variants. Both hold every score in memory."""

from typing import Any

import torch
from liger_kernel.ops.fused_neighborhood_attention import LigerFusedNeighborhoodAttentionFunction
from liger_kernel.ops.multi_token_attention import LigerMultiTokenAttentionFunction
from torch import Tensor

from popcorn.kernels._adapting import first_order, library_call, product_dtype


@library_call
def multi_token_attention(scores: Tensor, weight: Tensor, bias: Tensor | None, padding: int, sparse: bool) -> Any:
    # Liger's backward convolves what its forward saved, so both must run in one dtype, outside autocast.
    dtype = torch.promote_types(scores.dtype, weight.dtype)
    tensors = (None if tensor is None else tensor.to(dtype) for tensor in (scores, weight, bias))
    stride = dilation = groups = 1
    with torch.autocast(scores.device.type, enabled=False):
        out = LigerMultiTokenAttentionFunction.apply(*tensors, stride, padding, dilation, groups, sparse)
    return first_order(out).to(product_dtype(scores, weight))


@library_call
def neighborhood_attn(
    q: Tensor, k: Tensor, v: Tensor, kernel_size: int, dilation: int, softmax_scale: float | None
) -> Any:
    scale = None if softmax_scale is None else float(softmax_scale)
    return first_order(LigerFusedNeighborhoodAttentionFunction.apply(q, k, v, kernel_size, dilation, scale))
