"""Recurrences over one matrix of state, and the short convolution that their models put first."""

import functools

import torch

from popcorn.declare.case import Case
from popcorn.declare.manifest import FORWARD_ONLY, Adapter, Caution, Limit, at_most, same_dtype
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS
from popcorn.implementations.backends import library_version, supports


@functools.cache
def gated_backward_miscompiles() -> bool:
    """FLA raises in `chunk_bwd_dqkwg` then. It too looks at the process's GPU rather than at the tensors'."""
    if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability()[0] != 9:
        return False
    return supports(">=3.4.0,<3.7.1", library_version(TRITON_DISTRIBUTIONS) or "")


def _even_for_half_backward(case: Case) -> bool:
    # To normalise, FLA widens its inputs first.
    half = case.dtypes["q"] != "float32" and not case.options.get("normalize")
    return not (half and case.grad) or (case.dims["key_dim"] % 2 == 0 and case.dims["value_dim"] % 2 == 0)


_QKV, _RKV = same_dtype("q", "k", "v"), same_dtype("r", "k", "v")
_QKVAB, _RKVAB = same_dtype("q", "k", "v", "a", "b"), same_dtype("r", "k", "v", "a", "b")
_QKVP = same_dtype("q", "k", "v", "p")
_KEYS_FIT = at_most("key_dim", 256)
_HALF = Limit("needs float16 or bfloat16", lambda case: case.dtypes["q"] != "float32")
_EVEN = Limit("needs even key_dim and value_dim for a half-precision backward", _even_for_half_backward)
# These round a width up to a power of two, and a matrix product in Triton needs 16.
_DOT = Limit("needs key_dim and value_dim above 8", lambda case: min(case.dims["key_dim"], case.dims["value_dim"]) > 8)
_SOUND_TRITON = Limit(
    "has no backward on Hopper under Triton 3.4 to 3.7.0, which miscompiles it: install Triton 3.7.1 or later",
    lambda case: not (case.grad and gated_backward_miscompiles()),
)
# The fault follows the width alone, so a pass at a nearer length or with other options must not admit the call.
_WIDE_TILES = Caution(
    "gives wrong gradients unless key_dim and value_dim are above 32",
    lambda case: not case.grad or min(case.dims["key_dim"], case.dims["value_dim"]) > 32,
)

_CHUNKED = {
    "comba": (_QKVP, _KEYS_FIT, _SOUND_TRITON, _WIDE_TILES),
    "delta_rule": (_QKV, _KEYS_FIT, _HALF),
    "gated_delta_product": (_QKV, _KEYS_FIT, _HALF),
    "gated_delta_rule": (_QKV, _KEYS_FIT),
    "gated_oja_rule": (_QKV, _KEYS_FIT, at_most("value_dim", 256), _DOT),
    "gla": (_QKV, _DOT),
    "hgrn": (Limit("takes no cu_seqlens", lambda case: "cu_seqlens" not in case.dtypes),),
    "iplr_delta_rule": (_QKVAB, _KEYS_FIT, FORWARD_ONLY),
    "kda": (_QKV, _KEYS_FIT, _DOT),
    "lightning_attn": (_QKV, _EVEN),
    "linear_attn": (_QKV, _EVEN),
    "retention": (_QKV, _EVEN),
    "rwkv6": (_RKV, _DOT),
    "rwkv7": (_RKVAB, _KEYS_FIT, _DOT),
    "simple_gla": (_QKV, _EVEN, _SOUND_TRITON),
}
_FUSED = {
    "comba": (_QKV, FORWARD_ONLY),
    "delta_rule": (_QKV,),
    "gated_delta_product": (_QKV, FORWARD_ONLY),
    "gated_delta_rule": (_QKV, FORWARD_ONLY),
    "gated_oja_rule": (_QKV, at_most("value_dim", 128), FORWARD_ONLY),
    "gla": (_QKV,),
    "hgrn": (),
    "iplr_delta_rule": (_QKV,),
    "kda": (_QKV, FORWARD_ONLY),
    "lightning_attn": (_QKV,),
    "linear_attn": (_QKV,),
    "retention": (_QKV,),
    "rwkv6": (_RKV,),
    "rwkv7": (_RKV, FORWARD_ONLY),
    "simple_gla": (_QKV,),
}

ADAPTERS: tuple[Adapter, ...] = (
    *(Adapter(op, f"recurrences_chunked:{op}", limits) for op, limits in _CHUNKED.items()),
    *(Adapter(op, f"recurrences_fused:{op}", limits, "recurrent") for op, limits in _FUSED.items()),
    Adapter("causal_conv1d", "convolution:causal_conv1d"),
)
