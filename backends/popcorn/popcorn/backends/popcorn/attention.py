"""Packed attention through the variable-length FlashAttention that torch's CUDA builds carry."""

import torch
from torch import Tensor

from popcorn.kernels._adapting import dense
from popcorn.kernels.attention._fusing import attention_call, flash_options, operands, output_of
from popcorn.kernels.attention._longest import longest


@attention_call
def attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: None,
    sinks: None,
    dropout_p: float,
) -> Tensor:
    left, right = flash_options(causal, softmax_scale, window_size, softcap).get("window_size", (None, None))
    # This sizes the grid, whose spare blocks end at once. At 1 the kernel would take every sequence for one token.
    edges, most = dense(cu_seqlens), max(2, longest(cu_seqlens, len(q)))
    result = torch.ops.aten._flash_attention_forward(
        *operands(q, k, v), edges, edges, most, most, dropout_p=0.0, is_causal=bool(causal), return_debug_mask=False,
        scale=softmax_scale, window_size_left=left, window_size_right=right,
    )  # fmt: skip
    return output_of(result[0]).contiguous()
