"""FLA's causal attention with polynomial weights, or with weights by level."""

from typing import Any

from torch import Tensor

from fla.ops.based import parallel_based
from fla.ops.log_linear_attn import chunk_log_linear_attn
from fla.ops.rebased import parallel_rebased
from popcorn import KERNELS
from popcorn.backends.fla.prepared import prepared, real
from popcorn.backends.fla.recurrent_call import checked_boundaries
from popcorn.kernels.linear_attention.log_linear_attn import require_levels


def _lone_weight(q: Tensor, normalised: bool) -> bool:
    """One weight divided by itself has next to no gradient, where the kernels would leave their rounding."""
    return normalised and q.shape[1] == 1


@prepared
def based(q: Tensor, k: Tensor, v: Tensor, use_norm: bool, softmax_scale: float | None) -> Any:
    if _lone_weight(q, use_norm):
        return KERNELS["based"].reference(q, k, v, use_norm, softmax_scale)
    return parallel_based(q, k, v, real(softmax_scale), use_norm)


@prepared
def rebased(q: Tensor, k: Tensor, v: Tensor, eps: float, use_scale: bool, use_normalize: bool) -> Any:
    if _lone_weight(q, use_normalize):
        return KERNELS["rebased"].reference(q, k, v, eps, use_scale, use_normalize)
    return parallel_rebased(q, k, v, eps, use_scale, use_normalize)


@prepared
def log_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    level_scales: Tensor,
    initial_state: None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    offsets: None,
) -> Any:
    cu_seqlens = checked_boundaries(cu_seqlens, q.shape[1])
    # The kernels would give the missing levels a scale of zero.
    require_levels(q.shape[1] if cu_seqlens is None else int(cu_seqlens.diff().max()), level_scales.shape[3])
    return chunk_log_linear_attn(q, k, v, g, level_scales, cu_seqlens=cu_seqlens)[0]
