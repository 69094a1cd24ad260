from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import Fraction, UnitVectors
from popcorn.kernels.linear_attention._matrix import Edges, Keys, Scalars, States, Values, corrected, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = S + beta k (v - S^T k)^T, o = scale * S^T q",
    # DeltaNet 1.3B.
    **stateful([head_dims(16, 128, 128)], {"k": UnitVectors(), "beta": Fraction()}, gates=["beta"]),
)
def delta_rule(
    q: Keys,
    k: Keys,
    v: Values,
    beta: Scalars,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """DeltaNet: each token overwrites a fraction `beta` of the value under its key. Normalise the keys first."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        state = corrected(state, k, v, beta)
        return read(state, q), state

    return recur(step, (q, k, v, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
