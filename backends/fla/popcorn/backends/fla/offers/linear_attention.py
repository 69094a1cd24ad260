"""Linear attention with slots, feature maps or test-time training."""

from popcorn.backends.fla.offers.utilities import one_of
from popcorn.declare.manifest import FORWARD_ONLY, Adapter, Caution, Limit, at_most, multiple_of, same_dtype

_QKV, _QKVS = same_dtype("q", "k", "v"), same_dtype("q", "k", "v", "s")
_KEYS_FIT = at_most("key_dim", 128)
# The kernels round a width up to a power of two, and a matrix product in Triton needs 16.
_SLOT_DOT = Limit(
    "needs key_dim, value_dim and slots above 8",
    lambda case: min(case.dims[dim] for dim in ("key_dim", "value_dim", "slots")) > 8,
)
_LOG_LINEAR = (
    _QKV,
    multiple_of("key_dim", 64),
    one_of("value_dim", 16, 32, 64, 128, 256),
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
    one_of("mini_batch_size", 16, 32, 64),
    Limit("has no backward with cu_seqlens", lambda case: not (case.grad and "cu_seqlens" in case.dtypes)),
    # One lucky pass must not admit its neighbours.
    Caution("has a backward that misses the budget in nearly every case", lambda case: not case.grad),
)

ADAPTERS: tuple[Adapter, ...] = (
    Adapter("abc", "slots:abc", (_QKVS, _SLOT_DOT)),
    Adapter("abc", "slots_fused:abc", (_QKV,), "recurrent"),
    Adapter("gsa", "slots:gsa", (_QKVS, _SLOT_DOT)),
    Adapter("gsa", "slots_fused:gsa", (_QKV,), "recurrent"),
    Adapter("based", "weighted:based", (_QKV, _KEYS_FIT)),
    Adapter("rebased", "weighted:rebased", (_QKV, _KEYS_FIT)),
    Adapter("log_linear_attn", "weighted:log_linear_attn", _LOG_LINEAR),
    Adapter("mesa_net", "learners:mesa_net", (_QKV, _KEYS_FIT)),
    Adapter("mesa_net_decode", "learners:mesa_net_decode", (_QKV, _KEYS_FIT, at_most("value_dim", 128), FORWARD_ONLY)),
    Adapter("rwkv4", "rwkv:rwkv4"),
    Adapter("titans_linear", "learners:titans_linear", (_QKV,)),
    Adapter("ttt", "learners:ttt", _TTT),
)
