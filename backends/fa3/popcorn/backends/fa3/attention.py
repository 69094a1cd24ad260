"""FlashAttention-3's dense and packed attention. These adapters have never been run.

They follow the way in which transformers calls the library.
"""

from typing import Any

from flash_attn_interface import flash_attn_func, flash_attn_varlen_func
from torch import Tensor

from popcorn.kernels._adapting import dense
from popcorn.kernels.attention._fusing import attention_call, flash_options, operands, output_of


@attention_call
def attn(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return output_of(flash_attn_func(*operands(q, k, v), **flash_options(*options[:4])))


@attention_call
def attn_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *options: Any) -> Tensor:
    # The total bounds the longest sequence, and finding the exact length would make the host wait.
    edges, longest = dense(cu_seqlens), len(q)
    packing = {"cu_seqlens_q": edges, "cu_seqlens_k": edges, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return output_of(flash_attn_varlen_func(*operands(q, k, v), **packing, **flash_options(*options[:4])))
