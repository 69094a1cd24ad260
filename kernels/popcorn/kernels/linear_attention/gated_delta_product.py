from typing import Any

from jaxtyping import Float
from torch import Tensor

from popcorn import Choice, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._gates import Fraction, LogDecay, UnitVectors
from popcorn.kernels.linear_attention._matrix import (
    HALF_BETA_USES,
    Edges,
    Keys,
    Scalars,
    States,
    Values,
    corrected,
    read,
    recur,
)
from popcorn.kernels.linear_attention._stateful import SCALE, head_dims, like_results, matrix_state, stateful


def _empty_results(given: Arguments) -> Any:
    q, v = given["q"], given["v"]
    return like_results(matrix_state)(given | {"v": v.new_empty(*q.shape[:3], v.shape[3])})


@register_kernel(
    formula="S = exp(g) S, then num_householder times S = S + beta k (v - S^T k)^T, o = scale * S^T q",
    # Gated DeltaProduct as FLA configures it.
    **stateful(
        [head_dims(6, 256, 512)],
        {"k": UnitVectors(), "g": LogDecay(), "beta": Fraction()},
        gates=["g", "beta"],
        more_uses=[use._replace(changes={**use.changes, "num_householder": 2}) for use in HALF_BETA_USES],
        options={"num_householder": Choice((1, 2, 3)), "softmax_scale": SCALE},
        sized_by=["num_householder"],
        empty_results=_empty_results,
    ),
)
def gated_delta_product(
    q: Keys,
    k: Float[Tensor, "batch seq*num_householder heads key_dim"],
    v: Float[Tensor, "batch seq*num_householder heads value_dim"],
    g: Scalars,
    beta: Float[Tensor, "batch seq*num_householder heads"],
    num_householder: int = 1,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Gated DeltaProduct: `num_householder` steps of the delta rule a token. `cu_seqlens` counts tokens, not steps."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        state = state * g.exp()[..., None, None]
        for at in range(num_householder):
            state = corrected(state, k[:, at], v[:, at], beta[:, at])
        return read(state, q), state

    k, v, beta = (tensor.unflatten(1, (q.shape[1], num_householder)) for tensor in (k, v, beta))
    return recur(step, (q, k, v, g, beta), softmax_scale, initial_state, output_final_state, cu_seqlens)
