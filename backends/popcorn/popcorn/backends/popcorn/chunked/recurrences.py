"""Each op as a case of the one recurrence. `shared` is the rest of its arguments, as `chunked` names them."""

from typing import Any

from torch import Tensor

from popcorn.backends.popcorn.chunked.scan import chunked
from popcorn.kernels._adapting import library_call
from popcorn.kernels.linear_attention._grouped import for_value_heads


@library_call
def gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g, None, *shared)


@library_call
def simple_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g[..., None], None, *shared)


@library_call
def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, None, beta[..., None], *shared)


@library_call
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    normalize_qk: bool,
) -> Any:
    shared = softmax_scale, initial_state, output_final_state, cu_seqlens
    q, k = (for_value_heads(each, v.shape[2], normalize_qk) for each in (q, k))
    return chunked(q, k, v, g[..., None], beta[..., None], *shared)


@library_call
def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return chunked(q, k, v, g, beta[..., None], *shared)
