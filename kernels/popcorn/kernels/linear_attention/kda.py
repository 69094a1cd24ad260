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
    formula="S = diag(exp(g)) S, S = S + beta k (v - S^T k)^T, o = scale * S^T q",
    # Kimi Linear 48B, and KDA as FLA configures it.
    **stateful(
        [head_dims(32, 128, 128), head_dims(16, 128, 128)],
        {"k": UnitVectors(), "g": LogDecay(), "beta": Fraction()},
        gates=["g", "beta"],
        more_uses=[*HALF_BETA_USES, *TRAINING_USES],
    ),
)
def kda(
    q: Keys,
    k: Keys,
    v: Values,
    g: Keys,
    beta: Scalars,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Kimi delta attention: the delta rule after a decay exp(g) of each key feature. Normalise the keys first."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        state = corrected(state * g.exp()[..., None], k, v, beta)
        return read(state, q), state

    return recur(step, (q, k, v, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
