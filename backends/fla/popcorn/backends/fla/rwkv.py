"""RWKV-4's recurrence, and the steps around RWKV-7's. For one token FLA's wrappers would skip their kernels."""

from typing import Any

from torch import Tensor

from fla.modules.token_shift import token_shift as fused_token_shift
from fla.ops.rwkv4 import fused_recurrent_rwkv4
from fla.ops.rwkv7.fused_addcmul import FusedAddcmulRWKV7Function
from fla.ops.rwkv7.fused_k_update import KUpdateFunction
from fla.ops.rwkv7.gate_output_correction import gate_output_correction
from popcorn.backends.fla.compiling import room_to_recompile
from popcorn.backends.fla.prepared import prepared


@prepared
def rwkv4(w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Any:
    # FLA keeps every token's state in k's dtype, and returns the last as a view of them all.
    output, last = fused_recurrent_rwkv4(w, u, k.float(), v, state.float())
    return output.to(v.dtype), last.clone()


@prepared
def token_shift(x: Tensor) -> Any:
    return fused_token_shift(x)


class _Mix(FusedAddcmulRWKV7Function):  # type: ignore[misc]
    """FLA sums the shares' gradients under `torch.compile`."""

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> Any:
        with room_to_recompile():
            return FusedAddcmulRWKV7Function.backward(ctx, *upstreams)


@prepared
def rwkv7_addcmul(hidden_states: Tensor, *others: Tensor | None) -> Any:
    return _Mix.apply(hidden_states, *others)


@prepared
def rwkv7_k_update(k: Tensor, a: Tensor, ka: Tensor) -> Any:
    return KUpdateFunction.apply(k, a, ka.view(1, 1, -1), None, None)


@prepared
def rwkv7_gate_output(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Any:
    return gate_output_correction(o.flatten(2), r, k, r_k, v, g.flatten(2)).view(o.shape)
