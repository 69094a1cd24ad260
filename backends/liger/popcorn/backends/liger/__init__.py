"""Liger Kernel."""

from popcorn.declare.case import Case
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

_BLOCK = 65536
_GRID = 65535


def _sections_fit(case: Case) -> bool:
    match case.options["mrope_section"]:
        case (int(time), int(height), int(width)):
            return min(time, height, width) >= 0 and 2 * (time + height + width) == case.dims["head_dim"]
    return False


def _kernel_fits(case: Case) -> bool:
    padding = case.options["padding"]
    return isinstance(padding, int) and padding >= 0 and case.dims["seq"] + 2 * padding >= case.dims["kernel_size"]


def _planes(case: Case) -> int:
    return case.dims["batch"] * max(case.dims["channels"], case.dims["out_channels"])


def _sums_safely(case: Case) -> bool:
    return not case.grad or case.dtypes["weight"] == "float32" or case.dims["batch"] * case.dims["seq"] <= 40


# Whether a token is frequent depends on the data, so a pass on random tokens must not admit longer calls.
_SHORT_SUMS = Caution("sums gradients in the weight's dtype, so past 40 tokens needs float32 to train", _sums_safely)
# These failed in most cases, on values that any shape can hold. The few passes must not admit their neighbours.
_SHARP_TEACHER = Caution("loses up to half of the loss if the teacher's logits lie far apart", lambda case: False)
_ROUNDED_SCORES = Caution(
    "rounds too much in a half-precision backward", lambda case: not case.grad or case.dtypes["scores"] == "float32"
)
_MULTI_TOKEN = (
    _ROUNDED_SCORES,
    Limit("needs a padded seq of at least kernel_size", _kernel_fits),
    Limit(f"needs batch * channels <= {_GRID}", lambda case: _planes(case) <= _GRID),
    Limit("needs under 2^31 scores", lambda case: _planes(case) * case.dims["seq"] ** 2 < 2**31),
)
_NEIGHBORHOOD = (
    same_dtype("q", "k", "v"),
    # Under 9, its products are too narrow for tl.dot; over 128, its tiles outgrow shared memory.
    Limit("needs head_dim from 9 to 128", lambda case: 9 <= case.dims["head_dim"] <= 128),
    Limit(
        "needs under 2^31 scores", lambda case: case.dims["batch"] * case.dims["heads"] * case.dims["seq"] ** 2 < 2**31
    ),
)
_PLAIN_EXPERTS = (
    absent("gate_up_bias"),
    absent("down_bias"),
    option_is("gate", "swiglu"),
    option_is("interleaved", False),
    option_is("alpha", 1.0),
    option_is("up_offset", 0.0),
    option_is("limit", None),
)

MANIFEST = Manifest(
    name="liger",
    distributions=("liger-kernel",),
    versions=">=0.8.6,<0.9",
    devices=("cuda",),
    install="pip install 'liger-kernel>=0.8.6,<0.9'",
    adapters=(
        Adapter("rms_norm", "norm:rms_norm", (at_most("normalized_shape", _BLOCK),)),
        Adapter("layer_norm", "norm:layer_norm", (at_most("normalized_shape", _BLOCK),)),
        Adapter("add_rms_norm", "norm:add_rms_norm", (at_most("hidden", _BLOCK),)),
        Adapter("swiglu", "activation:swiglu", (at_most("hidden", _BLOCK), same_dtype("a", "b"))),
        Adapter("geglu", "activation:geglu", (at_most("hidden", _BLOCK), same_dtype("a", "b"))),
        Adapter("softmax", "activation:softmax"),
        Adapter("rope", "positional:rope", (frozen("cos", "sin"),)),
        Adapter("cross_entropy", "loss:cross_entropy"),
        Adapter("linear_cross_entropy", "loss:linear_cross_entropy"),
        Adapter("selective_log_softmax", "loss:selective_log_softmax", (FORWARD_ONLY,)),
        Adapter("sparsemax", "activation:sparsemax", (at_most("hidden", _BLOCK), option_is("dim", -1))),
        Adapter("dyt", "norm:dyt"),
        Adapter("poly_norm", "norm:poly_norm", (at_most("hidden", _BLOCK),)),
        Adapter("group_norm", "norm:group_norm", (at_most("num_groups", _GRID),)),
        Adapter("llama4_rope", "positional:llama4_rope", (frozen("freqs"), same_dtype("q", "k"))),
        Adapter(
            "qwen2vl_mrope",
            "positional:qwen2vl_mrope",
            (frozen("cos", "sin"), Limit("needs three sections that fill half of head_dim", _sections_fit)),
        ),
        Adapter("kl_div", "divergence:kl_div", (frozen("target"),)),
        Adapter("tvd", "divergence:tvd", (frozen("q"),)),
        Adapter("jsd", "divergence:jsd", (frozen("log_q"),)),
        Adapter("linear_jsd", "divergence:linear_jsd", (frozen("teacher", "teacher_weight"), _SHARP_TEACHER)),
        Adapter(
            "grpo_offpolicy",
            "divergence:grpo_offpolicy",
            (frozen("old_logp", "ref_logp", "advantages"), at_most("response", _GRID)),
        ),
        Adapter("multi_token_attention", "attention:multi_token_attention", _MULTI_TOKEN),
        Adapter("neighborhood_attn", "attention:neighborhood_attn", _NEIGHBORHOOD),
        Adapter("experts", "mixture:experts", _PLAIN_EXPERTS),
        Adapter("embedding", "experimental:embedding", (_SHORT_SUMS,)),
        Adapter("int8_int2_matmul", "experimental:int8_int2_matmul", (multiple_of("inner", 128),)),
    ),
    limits=(USUAL_FLOATS,),
    interpretable=True,
)
