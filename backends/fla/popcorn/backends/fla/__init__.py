"""Flash Linear Attention."""

import functools

import torch

from popcorn.declare.case import Case, dtype_named
from popcorn.declare.manifest import (
    FORWARD_ONLY,
    USUAL_FLOATS,
    Adapter,
    Caution,
    Limit,
    Manifest,
    absent,
    at_most,
    frozen,
    multiple_of,
    option_is,
    same_dtype,
)
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS
from popcorn.implementations.backends import library_version, supports
from popcorn.kernels._attention_limits import ONE_DTYPE, little_padding

_ROW_BYTES = 65536
_POWERS_OF_TWO = (16, 32, 64, 128, 256)


def _one_of(dim: str, *sizes: int) -> Limit:
    return Limit(f"needs {dim} in {sizes}", lambda case: case.dims[dim] in sizes)


def _row_fits(dim: str, *tensors: str) -> Limit:
    def allows(case: Case) -> bool:
        dtypes = {case.dtypes[name] for name in ("x", *tensors)}
        itemsize = dtype_named(case.dtypes["x"]).itemsize if len(dtypes) == 1 else 4
        return case.dims[dim] // case.dims.get("num_groups", 1) * itemsize <= _ROW_BYTES

    return Limit("normalises at most 64 KiB at a time", allows)


def _not_empty(dim: str) -> Limit:
    return Limit(f"needs {dim} > 0", lambda case: case.dims[dim] > 0)


def _tile(dim: str) -> Limit:
    """These kernels round a width up to a power of two, and a matrix product needs 16."""
    return Limit(f"needs 8 < {dim} <= 256", lambda case: 8 < case.dims[dim] <= 256)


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


_NORM = (_row_fits("hidden"),)
_NORM_LINEAR = (*_NORM, _not_empty("out_features"))
_ROTARY = (frozen("cos", "sin"), same_dtype("x", "cos", "sin"), at_most("head_dim", 256), _not_empty("half"))
# A chunk is one block, and a block's sides are powers of two.
_CHUNK = _one_of("chunk_size", *(2**power for power in range(9)))
# One block holds a whole row.
_ROW = at_most("hidden", 16384)

_ATTENTION = (ONE_DTYPE, at_most("head_dim", 256))
_CAUSAL = (*_ATTENTION, option_is("causal", True), option_is("softcap", None), absent("sinks"))
_LENGTHS = Limit("needs seq >= kv_seq / 2", little_padding)
_SPARSE = (
    ONE_DTYPE,
    _one_of("block_size", *_POWERS_OF_TWO),
    Limit(
        f"needs q_heads / kv_heads in {_POWERS_OF_TWO}",
        lambda case: case.dims["q_heads"] // case.dims["kv_heads"] in _POWERS_OF_TWO,
    ),
)
_FEW_BLOCKS = Limit(
    "needs block_count <= block_size / 2", lambda case: 2 * case.dims["block_count"] <= case.dims["block_size"]
)

_QKV, _RKV = same_dtype("q", "k", "v"), same_dtype("r", "k", "v")
_QKVAB, _RKVAB = same_dtype("q", "k", "v", "a", "b"), same_dtype("r", "k", "v", "a", "b")
_QKVP, _QKVS = same_dtype("q", "k", "v", "p"), same_dtype("q", "k", "v", "s")
_KEYS_FIT, _NARROW_KEYS = at_most("key_dim", 256), at_most("key_dim", 128)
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
_SLOT_DOT = Limit(
    "needs key_dim, value_dim and slots above 8",
    lambda case: min(case.dims[dim] for dim in ("key_dim", "value_dim", "slots")) > 8,
)
_LOG_LINEAR = (
    _QKV,
    multiple_of("key_dim", 64),
    _one_of("value_dim", 16, 32, 64, 128, 256),
    at_most("seq", 2**17),
    Limit("needs 7 levels, those of one chunk, or more", lambda case: case.dims["levels"] >= 7),
    Limit(
        "keeps a state of another form, which holds the last chunk's tokens",
        lambda case: "initial_state" not in case.dtypes and not case.options["output_final_state"],
    ),
)
_TTT = (
    _QKV,
    at_most("head_dim", 128),
    _one_of("mini_batch_size", 16, 32, 64),
    Limit("has no backward with cu_seqlens", lambda case: not (case.grad and "cu_seqlens" in case.dtypes)),
    # One lucky pass must not admit its neighbours.
    Caution("has a backward that misses the budget in nearly every case", lambda case: not case.grad),
)

# Each module's adapters, which are named after their ops, with their limits.
_OPS_BY_MODULE: dict[str, dict[str, tuple[Limit, ...]]] = {
    "activation": {
        **dict.fromkeys(("bias_gelu", "log_sigmoid", "sigmoid", "sqrelu", "swish"), ()),
        "gelu": (option_is("approximate", "tanh"),),
        # It holds a whole row in one block, and its tuner tries that with a single warp.
        "softmax": (at_most("hidden", 32768),),
        "swiglu": (same_dtype("a", "b"),),
    },
    "norm": {
        **dict.fromkeys(("l2_norm", "layer_norm_gated", "rms_norm_gated"), _NORM),
        **dict.fromkeys(("layer_norm", "rms_norm"), (_row_fits("normalized_shape"),)),
        "add_rms_norm": (_row_fits("hidden", "residual"),),
        "group_norm": (_row_fits("channels"),),
    },
    "norm_linear": {
        **dict.fromkeys(("layer_norm_linear", "layer_norm_linear_quant", "layer_norm_swish_linear"), _NORM_LINEAR),
        **dict.fromkeys(("rms_norm_linear", "rms_norm_linear_quant", "rms_norm_swish_linear"), _NORM_LINEAR),
        "bit_linear": _NORM_LINEAR,
        "group_norm_linear": (_row_fits("channels"), _not_empty("out_features")),
    },
    "linear": {"addmm": (), "matmul": (), "rwkv7_channel_mixing": (), "swiglu_linear": (_not_empty("out_features"),)},
    "positional": {"rotary_embedding": _ROTARY},
    "loss": {
        **dict.fromkeys(("cross_entropy", "linear_cross_entropy"), ()),
        "grpo": (frozen("ref_logp", "advantages", "completion_mask"),),
        "linear_kl_div": (frozen("target_x", "target_weight"),),
    },
    "attention": {
        **dict.fromkeys(("forgetting_attn", "wall_attn"), _ATTENTION),
        "attn": (*_CAUSAL, _LENGTHS),
        "attn_varlen": _CAUSAL,
        "path_attn": (ONE_DTYPE, _one_of("head_dim", *_POWERS_OF_TWO[:-1])),
        "deltaformer": (ONE_DTYPE, _one_of("head_dim", *_POWERS_OF_TWO)),
    },
    "sparse_attention": {
        "nsa": (*_SPARSE, _tile("head_dim"), _FEW_BLOCKS),
        "nsa_compression": (*_SPARSE, _tile("key_dim"), _tile("value_dim")),
    },
    "recurrences_chunked": {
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
    },
    "recurrences_fused": {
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
    },
    "slots": dict.fromkeys(("abc", "gsa"), (_QKVS, _SLOT_DOT)),
    "slots_fused": dict.fromkeys(("abc", "gsa"), (_QKV,)),
    "weighted": {"based": (_QKV, _NARROW_KEYS), "rebased": (_QKV, _NARROW_KEYS), "log_linear_attn": _LOG_LINEAR},
    "learners": {
        "mesa_net": (_QKV, _NARROW_KEYS),
        "mesa_net_decode": (_QKV, _NARROW_KEYS, at_most("value_dim", 128), FORWARD_ONLY),
        "titans_linear": (_QKV,),
        "ttt": _TTT,
    },
    "rwkv": {
        **dict.fromkeys(("rwkv4", "token_shift"), ()),
        **dict.fromkeys(("rwkv7_addcmul", "rwkv7_k_update"), (_ROW,)),
        "rwkv7_gate_output": (at_most("head_dim", 1024),),
    },
    "convolution": {"causal_conv1d": ()},
    "utilities": {
        **dict.fromkeys(("chunk_global_cumsum", "logsumexp"), ()),
        **dict.fromkeys(("chunk_local_cumsum", "kda_gate_cumsum", "mean_pooling"), (_CHUNK,)),
        "kda_gate": (at_most("key_dim", 1024),),
        "solve_tril": (_one_of("block_size", 16, 32, 64),),
    },
}

MANIFEST = Manifest(
    name="fla",
    distributions=("flash-linear-attention", "fla-core"),
    versions=">=0.6.1,<0.7",
    devices=("cuda",),
    install="pip install 'flash-linear-attention>=0.6.1,<0.7'",
    adapters=tuple(
        Adapter(op, f"{module}:{op}", limits, "recurrent" if module.endswith("_fused") else None)
        for module, ops in _OPS_BY_MODULE.items()
        for op, limits in ops.items()
    ),
    limits=(USUAL_FLOATS,),
    min_capability=(8, 0),
    interpretable=True,
    slow_to_compile=True,
    autotuned="fla",
    before_untuned="own_kernels:keep_to_own_kernels",
)
