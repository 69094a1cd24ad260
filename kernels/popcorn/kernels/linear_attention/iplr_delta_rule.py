from torch import Tensor

from popcorn import Use, register_kernel
from popcorn.kernels._gates import Along, UnitVectors
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = S + b (S^T a)^T + k v^T, o = scale * S^T q",
    # No model is published, so these are DeltaNet 1.3B's.
    **stateful(
        [head_dims(16, 128, 128)], {"a": UnitVectors(), "b": Along("a", -1.0)}, more_uses=[Use({}, ("initial_state",))]
    ),
)
def iplr_delta_rule(
    q: Keys,
    k: Keys,
    v: Values,
    a: Keys,
    b: Keys,
    initial_state: States | None,
    softmax_scale: float | None = None,
    output_final_state: bool = True,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """A delta rule whose transition is the identity plus `b a^T`. It returns its final state unless told not to."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        state = state + outer(b, read(state, a)) + outer(k, v)
        return read(state, q), state

    return recur(step, (q, k, v, a, b), softmax_scale, initial_state, output_final_state, cu_seqlens)
