from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import Fraction, LogDecay, UnitVectors
from popcorn.kernels.linear_attention._matrix import (
    HALF_BETA_USES,
    TRAINING_USES,
    Edges,
    Keys,
    Scalars,
    States,
    Values,
    corrected,
    read,
    recur,
)
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = exp(g) S, S = S + beta k (v - S^T k)^T, o = scale * S^T q",
    # Qwen3-Next 80B, and Gated DeltaNet as FLA configures it.
    **stateful(
        [head_dims(32, 128, 128), head_dims(6, 256, 512)],
        {"k": UnitVectors(), "g": LogDecay(), "beta": Fraction()},
        gates=["g", "beta"],
        more_uses=[*HALF_BETA_USES, *TRAINING_USES],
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
) -> Values | tuple[Values, States]:
    """Gated DeltaNet: the delta rule after a decay whose logarithm is `g`. Normalise the keys first."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        state = corrected(state * g.exp()[..., None, None], k, v, beta)
        return read(state, q), state

    return recur(step, (q, k, v, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
