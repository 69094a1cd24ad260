from torch import Tensor

from popcorn import Free, register_kernel
from popcorn.kernels._gates import Along, LogDecay, UnitVectors
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = diag(exp(w)) S + b (S^T a)^T + k v^T, o = scale * S^T r",
    # RWKV-7 Goose 1.5B and 2.9B.
    **stateful(
        [head_dims(32, 64, 64), head_dims(40, 64, 64)],
        {"w": LogDecay(), "a": UnitVectors(), "b": Along("a", -1.0)},
        gates=["w"],
        options={"softmax_scale": Free(probe=0.37)},
    ),
)
def rwkv7(
    r: Keys,
    w: Keys,
    k: Keys,
    v: Values,
    a: Keys,
    b: Keys,
    softmax_scale: float = 1.0,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """RWKV-7's time mixing: the transition is a decay, whose logarithm is `w`, plus `b a^T`."""

    def step(state: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        state = state * w.exp()[..., None] + outer(b, read(state, a)) + outer(k, v)
        return read(state, r), state

    return recur(step, (r, k, v, w, a, b), softmax_scale, initial_state, output_final_state, cu_seqlens)
