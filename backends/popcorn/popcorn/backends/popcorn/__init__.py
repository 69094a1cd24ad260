"""Popcorn's own Triton kernels, its recurrences in plain torch, and packed attention through torch's own kernel."""

from popcorn.backends.popcorn import chunked, decode, delta, float8, lora, routed, state_space
from popcorn.backends.popcorn.releases import TUPLES
from popcorn.declare.manifest import USUAL_FLOATS, Adapter, Caution, Manifest, absent, at_most, multiple_of, option_is
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS
from popcorn.kernels._attention_limits import HALF_PRECISION

_OPS_BY_MODULE = {
    "norm": ("rms_norm", "add_rms_norm", "layer_norm", "rms_norm_gated"),
    "glu": ("swiglu", "geglu"),
    "softmax": ("softmax",),
    "rotary": ("rope", "rotary_embedding"),
    "loss": ("cross_entropy", "selective_log_softmax"),
    "linear_loss": ("linear_cross_entropy",),
    "logprobs": ("linear_logprobs",),
    "mlp": ("swiglu_mlp", "momoe"),
}
_ATTENTION_LIMITS = (HALF_PRECISION, multiple_of("head_dim", 8), at_most("head_dim", 256))
# It is timed at short caches. With a soft cap or sinks the reference would be slower still.
_LONG_CACHE = Caution(
    "does not split a long cache among programs",
    lambda case: (
        case.dims["kv_seq"] <= max(1024, 64 * case.dims["seq"])
        or case.options["softcap"] is not None
        or "sinks" in case.dtypes
    ),
)
_FLASH_LIMITS = (
    *_ATTENTION_LIMITS,
    option_is("softcap", None),
    absent("sinks"),
    # The sequences lie along the second axis of a launch grid.
    at_most("boundaries", 2**16),
)

MANIFEST = Manifest(
    name="popcorn",
    distributions=TRITON_DISTRIBUTIONS,
    versions=">=3.1",
    devices=("cuda",),
    install="pip install triton (a CUDA build of torch brings it)",
    adapters=(
        *(Adapter(op, f"{module}:{op}") for module, ops in _OPS_BY_MODULE.items() for op in ops),
        Adapter("norm_rope", "norm_rotary:norm_rope", (at_most("head_dim", 1024), TUPLES), variant="triton"),
        *chunked.ADAPTERS,
        *decode.ADAPTERS,
        *delta.ADAPTERS,
        *float8.ADAPTERS,
        *lora.ADAPTERS,
        *routed.ADAPTERS,
        *state_space.ADAPTERS,
        Adapter("attn_varlen", "attention:attn_varlen", _FLASH_LIMITS, plain_torch=True, needs_device=True),
        Adapter("attn", "flash:attn", (*_ATTENTION_LIMITS, _LONG_CACHE), variant="triton"),
        Adapter("attn_varlen", "flash:attn_varlen", _ATTENTION_LIMITS, variant="triton"),
    ),
    limits=(USUAL_FLOATS,),
    min_capability=(8, 0),
    interpretable=True,
    splits="splits:SPLITS",
)
