from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import Along, Fraction, LogDecay, UnitVectors
from popcorn.kernels.linear_attention._matrix import (
    HALF_BETA_USES,
    Edges,
    Keys,
    Scalars,
    States,
    Values,
    outer,
    read,
    recur,
)
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = exp(g) S + beta k (v - S^T p)^T, o = scale * S^T q",
    # Comba as FLA configures it.
    **stateful(
        [head_dims(6, 256, 512)],
        {"k": UnitVectors(), "p": Along("k"), "g": LogDecay(), "beta": Fraction()},
        gates=["g", "beta"],
        more_uses=HALF_BETA_USES,
    ),
)
def comba(
    q: Keys,
    k: Keys,
    v: Values,
    p: Keys,
    g: Scalars,
    beta: Scalars,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Comba: a gated delta rule that reads the old value under `p`, and does so before the decay."""

    def step(
        state: Tensor, q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        state = state * g.exp()[..., None, None] + outer(k, beta[..., None] * (v - read(state, p)))
        return read(state, q), state

    return recur(step, (q, k, v, p, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
