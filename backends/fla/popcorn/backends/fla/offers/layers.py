"""Norms, activations, rotary embedding, losses and linear layers."""

from popcorn.declare.case import Case, dtype_named
from popcorn.declare.manifest import Adapter, Limit, at_most, frozen, option_is, same_dtype

_ROW_BYTES = 65536


def _row_fits(dim: str, *tensors: str) -> Limit:
    def allows(case: Case) -> bool:
        dtypes = {case.dtypes[name] for name in ("x", *tensors)}
        itemsize = dtype_named(case.dtypes["x"]).itemsize if len(dtypes) == 1 else 4
        return case.dims[dim] // case.dims.get("num_groups", 1) * itemsize <= _ROW_BYTES

    return Limit("normalises at most 64 KiB at a time", allows)


def _not_empty(dim: str) -> Limit:
    return Limit(f"needs {dim} > 0", lambda case: case.dims[dim] > 0)


_NORM = (_row_fits("hidden"),)
_NORM_LINEAR = (*_NORM, _not_empty("out_features"))

ADAPTERS: tuple[Adapter, ...] = (
    Adapter("bias_gelu", "activation:bias_gelu"),
    Adapter("gelu", "activation:gelu", (option_is("approximate", "tanh"),)),
    Adapter("log_sigmoid", "activation:log_sigmoid"),
    Adapter("sigmoid", "activation:sigmoid"),
    # It holds a whole row in one block, and its tuner tries that with a single warp.
    Adapter("softmax", "activation:softmax", (at_most("hidden", 32768),)),
    Adapter("sqrelu", "activation:sqrelu"),
    Adapter("swiglu", "activation:swiglu", (same_dtype("a", "b"),)),
    Adapter("swish", "activation:swish"),
    Adapter("add_rms_norm", "norm:add_rms_norm", (_row_fits("hidden", "residual"),)),
    Adapter("group_norm", "norm:group_norm", (_row_fits("channels"),)),
    Adapter("l2_norm", "norm:l2_norm", _NORM),
    Adapter("layer_norm", "norm:layer_norm", (_row_fits("normalized_shape"),)),
    Adapter("layer_norm_gated", "norm:layer_norm_gated", _NORM),
    Adapter("rms_norm", "norm:rms_norm", (_row_fits("normalized_shape"),)),
    Adapter("rms_norm_gated", "norm:rms_norm_gated", _NORM),
    Adapter("bit_linear", "norm_linear:bit_linear", _NORM_LINEAR),
    Adapter("group_norm_linear", "norm_linear:group_norm_linear", (_row_fits("channels"), _not_empty("out_features"))),
    Adapter("layer_norm_linear", "norm_linear:layer_norm_linear", _NORM_LINEAR),
    Adapter("layer_norm_linear_quant", "norm_linear:layer_norm_linear_quant", _NORM_LINEAR),
    Adapter("layer_norm_swish_linear", "norm_linear:layer_norm_swish_linear", _NORM_LINEAR),
    Adapter("rms_norm_linear", "norm_linear:rms_norm_linear", _NORM_LINEAR),
    Adapter("rms_norm_linear_quant", "norm_linear:rms_norm_linear_quant", _NORM_LINEAR),
    Adapter("rms_norm_swish_linear", "norm_linear:rms_norm_swish_linear", _NORM_LINEAR),
    Adapter("addmm", "linear:addmm"),
    Adapter("matmul", "linear:matmul"),
    Adapter("rwkv7_channel_mixing", "linear:rwkv7_channel_mixing"),
    Adapter("swiglu_linear", "linear:swiglu_linear", (_not_empty("out_features"),)),
    Adapter(
        "rotary_embedding",
        "positional:rotary_embedding",
        (frozen("cos", "sin"), same_dtype("x", "cos", "sin"), at_most("head_dim", 256), _not_empty("half")),
    ),
    Adapter("cross_entropy", "loss:cross_entropy"),
    Adapter("grpo", "loss:grpo", (frozen("ref_logp", "advantages", "completion_mask"),)),
    Adapter("linear_cross_entropy", "loss:linear_cross_entropy"),
    Adapter("linear_kl_div", "loss:linear_kl_div", (frozen("target_x", "target_weight"),)),
)
