"""Functions that stand in for torch's, with the same signatures."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.kernels import attn

__all__ = ["scaled_dot_product_attention"]

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch's function, through `attn` where that op can express the call. Any other call goes to torch."""
    plain = attn_mask is None and dropout_p == 0 and isinstance(is_causal, bool)
    positive = scale is None or (isinstance(scale, int | float) and 0 < scale < math.inf)
    if not (plain and positive and _are_heads(query, key, value, enable_gqa)) or (
        is_causal and query.shape[-2] > key.shape[-2]
    ):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    # torch stands the first query at the first key, so the keys past the last query are never seen.
    if is_causal and query.shape[-2] < key.shape[-2]:
        key, value = key[..., : query.shape[-2], :], value[..., : query.shape[-2], :]
    output: Tensor = attn(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), is_causal, scale)
    # As from torch's fused kernels, a contiguous query gives a result that `view` takes.
    return output.transpose(1, 2).contiguous() if query.is_contiguous() else output.transpose(1, 2)


def _are_heads(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> bool:
    """Whether they are plain [batch, heads, seq, width] tensors that go together with no broadcasting."""
    tensors = query, key, value
    if not all(type(each) is Tensor and not each.is_nested and each.dim() == 4 and each.numel() for each in tensors):
        return False
    if not all(each.dtype in _FLOATS and each.device == query.device for each in tensors):
        return False
    (batch, heads, _, width), (kv_batch, kv_heads, _, kv_width) = query.shape, key.shape
    one_dtype = query.dtype == key.dtype == value.dtype
    cast = all(each.dtype != torch.float64 for each in tensors) and not query.is_meta
    return (
        (one_dtype or (cast and torch.is_autocast_enabled(query.device.type)))
        and key.shape == value.shape
        and (batch == kv_batch and width == kv_width)
        and (heads % kv_heads == 0 if grouped else heads == kv_heads)
    )
