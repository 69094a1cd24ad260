import itertools
from typing import Any, TypeAlias

from jaxtyping import Float
from torch import Tensor

from popcorn import Rule, Sizes, Use, register_kernel
from popcorn.kernels._gates import Fraction, LogDecay
from popcorn.kernels.linear_attention._grouped import UnitUnlessNormalized, for_value_heads
from popcorn.kernels.linear_attention._matrix import HALF_BETA_USES, TRAINING_USES, Edges, Keys, corrected, read, recur
from popcorn.kernels.linear_attention._stateful import (
    CHECKS,
    STATE_RULES,
    TIMED_TOKENS,
    fit_states,
    head_dims,
    like_results,
    sequence_lengths,
    state_uses,
    stateful,
)

Values: TypeAlias = Float[Tensor, "batch seq value_heads value_dim"]
Scalars: TypeAlias = Float[Tensor, "batch seq value_heads"]
States: TypeAlias = Float[Tensor, "states value_heads key_dim value_dim"]

# Qwen3-Next 80B, and Gated DeltaNet as FLA configures it.
_MODELS = [head_dims(16, 128, 128) | {"value_heads": 32}, head_dims(6, 256, 512) | {"value_heads": 6}]
_CHECKS = {
    **CHECKS,
    "odd": head_dims(3, 17, 19) | {"value_heads": 6, "batch": 2, "seq": 83},
    "wide": head_dims(2, 128, 128) | {"value_heads": 6, "batch": 2, "seq": 150},
}
_WIDE = ("g", "initial_state")
_NORMALIZED = {"normalize_qk": True}
_RESUMED = _NORMALIZED | {"initial_state": True, "output_final_state": True}
# As transformers calls it: training, decoding, and then each other way, with the cache's state in either precision.
_MODEL_USES = [
    Use(_NORMALIZED, ("g",), tokens=(1024, 8192), float16=True),
    Use(_RESUMED, _WIDE, tokens=(1, 16), grad=False, float16=True),
    Use(_RESUMED, ("g",), grad=False, float16=True),
    Use(_NORMALIZED | {"output_final_state": True}, ("g",), float16=True),
    *(
        Use(_NORMALIZED | {"initial_state": resumed, "output_final_state": final, "cu_seqlens": packed}, _WIDE)
        for resumed, final, packed in itertools.product((False, True), repeat=3)
    ),
]
_USES = [*_MODEL_USES, *state_uses(["g", "beta"]), *HALF_BETA_USES, *TRAINING_USES]
_GROUPS = Rule(
    "v",
    "a multiple of the heads of q and k",
    lambda d: d["value_heads"] == d["heads"] * max(1, d["value_heads"] // max(1, d["heads"])),
)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
    *others, normalize_qk = rest
    return *(for_value_heads(each, v.shape[2], normalize_qk).to(each.dtype) for each in (q, k)), v, *others


@register_kernel(
    formula="S = exp(g) S, S = S + beta k (v - S^T k)^T, o = scale * S^T q",
    added=("normalize_qk",),
    added_dims={"value_heads": "heads"},
    without_added=_ungrouped,
    **stateful(
        _MODELS,
        {"k": UnitUnlessNormalized(), "g": LogDecay(), "beta": Fraction()},
        sizes=Sizes(_MODELS, sequence_lengths, _CHECKS, tokens=TIMED_TOKENS, fit=fit_states, uses=_USES),
        rules=(*STATE_RULES, _GROUPS),
        empty_results=like_results(lambda given: (given["v"].shape[2], given["k"].shape[3], given["v"].shape[3])),
    ),
)
def gated_delta_rule(
    q: Keys,
    k: Keys,
    v: Values,
    g: Scalars,
    beta: Scalars,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
    normalize_qk: bool = False,
) -> Values | tuple[Values, States]:
    """Gated DeltaNet: the delta rule after a decay whose logarithm is `g`. The keys must be of length 1.

    `normalize_qk` sees to that: it multiplies `q` and `k` by rsqrt(sum x^2 + 1e-6).
    Consecutive value heads share a head of `q` and `k`, as `repeat_interleave` groups them.
    """

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        state = corrected(state * g.exp()[..., None, None], k, v, beta)
        return read(state, q), state

    q, k = (for_value_heads(each, v.shape[2], normalize_qk) for each in (q, k))
    return recur(step, (q, k, v, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
