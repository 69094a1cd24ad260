from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import Fraction, LogDecay, UnitVectors
from popcorn.kernels.linear_attention._matrix import Edges, Keys, Scalars, States, Values, corrected, read, recur
from popcorn.kernels.linear_attention._stateful import CHECKS, head_dims, stateful


@register_kernel(
    formula="S = S diag(exp(gv)), S = S + beta (k - S v) v^T, o = scale * S^T q",
    # No model is published, so these are DeltaNet 1.3B's.
    **stateful(
        [head_dims(16, 128, 128)],
        {"v": UnitVectors(), "gv": LogDecay(), "beta": Fraction()},
        gates=["gv", "beta"],
        checks={**CHECKS, "broad": head_dims(2, 256, 128) | {"batch": 1, "seq": 70}},
    ),
)
def gated_oja_rule(
    q: Keys,
    k: Keys,
    v: Values,
    gv: Values,
    beta: Scalars,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Oja's rule: a gated delta rule that stores each key under its value. Normalise the values first."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gv: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        state = corrected(state.mT * gv.exp()[..., None], v, k, beta).mT
        return read(state, q), state

    return recur(step, (q, k, v, gv, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
