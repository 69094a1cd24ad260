"""FLA's token-by-token kernels, for decoding. `shared` is the rest of an op's arguments, as `call` names them."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.ops.comba import fused_recurrent_comba
from fla.ops.delta_rule import fused_recurrent_delta_rule
from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
from fla.ops.gated_oja_rule import fused_recurrent_gated_oja_rule
from fla.ops.generalized_delta_rule import fused_recurrent_iplr_delta_rule
from fla.ops.gla import fused_recurrent_gla
from fla.ops.hgrn import fused_recurrent_hgrn
from fla.ops.kda import fused_recurrent_kda
from fla.ops.lightning_attn import fused_recurrent_lightning_attn
from fla.ops.linear_attn import fused_recurrent_linear_attn
from fla.ops.retention import fused_recurrent_retention
from fla.ops.rwkv6 import fused_recurrent_rwkv6
from fla.ops.rwkv7 import fused_recurrent_rwkv7
from fla.ops.simple_gla import fused_recurrent_simple_gla
from popcorn.backends.fla.recurrent_call import call, call_delta, call_linear_attn, checked_boundaries, float_state
from popcorn.kernels._adapting import dense, first_order, library_call
from popcorn.kernels.linear_attention.lightning_attn import check_layer


@library_call
def gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_gla, (q, k, v, g), *shared)


@library_call
def simple_gla(q: Tensor, k: Tensor, v: Tensor, g: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_simple_gla, (q, k, v, g), *shared)


@library_call
def delta_rule(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_delta_rule, (q, k, v, beta), *shared)


@library_call
def kda(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_kda, (q, k, v, g, beta), *shared)


@library_call
def retention(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_retention, (q, k, v), *shared)


@library_call
def gated_oja_rule(q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_gated_oja_rule, (q, k, v, gv, beta), *shared)


@library_call
def rwkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_rwkv6, (r, k, v, w, u), *shared)


@library_call
def rwkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_rwkv7, (r, w, k, v, a, b), *shared)


@library_call
def comba(q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor, *shared: Any) -> Any:
    return call(fused_recurrent_comba, (q, k, p, v, g, beta), *shared)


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
    return call(fused_recurrent_iplr_delta_rule, (q, k, v, a, b), softmax_scale, initial_state, *shared)


@library_call
def lightning_attn(q: Tensor, k: Tensor, v: Tensor, layer_idx: int, num_layers: int, *shared: Any) -> Any:
    check_layer(layer_idx, num_layers)
    return call(fused_recurrent_lightning_attn, (q, k, v), *shared, layer_idx=layer_idx, num_layers=num_layers)


@library_call
def linear_attn(q: Tensor, k: Tensor, v: Tensor, *shared: Any) -> Any:
    return call_linear_attn(fused_recurrent_linear_attn, (q, k, v), *shared)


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
    return call_delta(
        fused_recurrent_gated_delta_rule, (q, k, v, g), *shared, beta=dense(beta), normalize_qk=normalize_qk
    )


@library_call
def gated_delta_product(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, num_householder: int, *shared: Any
) -> Any:
    """A gated delta rule over the steps. A token's first step has its decay, and its last has its query."""

    def over_steps(q: Tensor, *, cu_seqlens: Tensor | None, **options: Any) -> Any:
        spare = num_householder - 1
        output, state = fused_recurrent_gated_delta_rule(
            F.pad(q[:, :, None], (0, 0, 0, 0, spare, 0)).flatten(1, 2),
            dense(k),
            dense(v),
            F.pad(g[:, :, None], (0, 0, 0, spare)).flatten(1, 2),
            beta=dense(beta),
            cu_seqlens=None if cu_seqlens is None else cu_seqlens * num_householder,
            **options,
        )
        return output[:, spare::num_householder].contiguous(), state

    return call(over_steps, (q,), *shared)


@library_call
def hgrn(
    x: Tensor, g: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None
) -> Any:
    # The final state has the dtype of the input, and would be rounded at every step of decoding.
    given = dense(x.float() if output_final_state else x)
    boundaries = checked_boundaries(cu_seqlens, x.shape[1])
    output, state = fused_recurrent_hgrn(given, dense(g), float_state(initial_state), output_final_state, boundaries)
    output = first_order(output).to(x.dtype)
    return (output, state) if output_final_state else output
