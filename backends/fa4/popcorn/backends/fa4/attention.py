"""FlashAttention-4's dense and packed attention."""

from typing import Any

from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from torch import Tensor

from popcorn.kernels._adapting import dense
from popcorn.kernels.attention._fusing import attention_call, flash_options, operands, output_of


def _keywords(
    causal: bool,
    softmax_scale: float | None,
    window_size: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> dict[str, Any]:
    learnable_sink = None if sinks is None else dense(sinks)
    return flash_options(causal, softmax_scale, window_size, softcap) | {"learnable_sink": learnable_sink}


@attention_call
def attn(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return output_of(flash_attn_func(*operands(q, k, v), **_keywords(*options)))


@attention_call
def attn_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *options: Any) -> Tensor:
    # The longest sequence is optional, and finding it would make the host wait.
    edges = dense(cu_seqlens)
    return output_of(
        flash_attn_varlen_func(*operands(q, k, v), cu_seqlens_q=edges, cu_seqlens_k=edges, **_keywords(*options))
    )
