"""FLA's chunked recurrences. `shared` is the rest of an op's arguments, as `call` names them."""

from typing import Any

from torch import Tensor

from fla.ops.comba import chunk_comba
from fla.ops.delta_rule import chunk_delta_rule
from fla.ops.gated_delta_product import chunk_gated_delta_product
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_oja_rule import chunk_gated_oja_rule
from fla.ops.generalized_delta_rule import chunk_iplr_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.hgrn import chunk_hgrn
from fla.ops.kda import chunk_kda
from fla.ops.lightning_attn import chunk_lightning_attn
from fla.ops.linear_attn import chunk_linear_attn
from fla.ops.retention import chunk_retention
from fla.ops.rwkv6 import chunk_rwkv6
from fla.ops.rwkv7 import chunk_rwkv7
from fla.ops.simple_gla import chunk_simple_gla
from popcorn.backends.fla.recurrent_call import call, call_delta, call_gated, call_linear_attn, float_state
from popcorn.kernels._adapting import dense, first_order, library_call
from popcorn.kernels.linear_attention.lightning_attn import check_layer


@library_call
def gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return call(chunk_gla, (q, k, v, g), *shared)


@library_call
def simple_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return call(chunk_simple_gla, (q, k, v, g), *shared)


@library_call
def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(chunk_delta_rule, (q, k, v, beta), *shared)


@library_call
def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(chunk_kda, (q, k, v, g, beta), *shared)


@library_call
def retention(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> Any:
    return call(chunk_retention, (q, k, v), *shared)


@library_call
def gated_oja_rule(q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call_gated(chunk_gated_oja_rule, (q, k, v, gv, beta), *shared, gate=3)


@library_call
def rwkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, *shared: Any) -> Any:
    return call_gated(chunk_rwkv6, (r, k, v, w, u), *shared, gate=3, reads_first=True)


@library_call
def rwkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, *shared: Any) -> Any:
    return call_gated(chunk_rwkv7, (r, w, k, v, a, b), *shared, gate=1)


@library_call
def comba(q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(chunk_comba, (q, k, v, p, g, beta), *shared)


@library_call
def iplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state: Tensor | None,
    softmax_scale: float | None,
    *shared: Any,
) -> Any:
    return call(chunk_iplr_delta_rule, (q, k, v, a, b), softmax_scale, initial_state, *shared)


@library_call
def lightning_attn(q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, *shared: Any) -> Any:
    check_layer(layer_idx, num_layers)
    return call(chunk_lightning_attn, (q, k, v), *shared, layer_idx=layer_idx, num_layers=num_layers)


@library_call
def linear_attn(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> Any:
    return call_linear_attn(chunk_linear_attn, (q, k, v), *shared)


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
    return call_delta(chunk_gated_delta_rule, (q, k, v, g, beta), *shared, normalize_qk=normalize_qk)


@library_call
def gated_delta_product(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, num_householder: int, *shared: Any
) -> Any:
    return call_gated(chunk_gated_delta_product, (q, k, v, g, beta), *shared, gate=3, num_householder=num_householder)


@library_call
def hgrn(x: Tensor, g: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: None) -> Any:
    output, state = chunk_hgrn(dense(x), dense(g), float_state(initial_state), output_final_state)
    return (first_order(output), state) if output_final_state else first_order(output)
