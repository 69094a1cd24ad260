from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = diag(exp(g)) S + k v^T, o = scale * S^T q",
    # GLA 1.3B and 340M.
    **stateful([head_dims(4, 256, 512), head_dims(4, 128, 256)], {"g": LogDecay()}, gates=["g"]),
)
def gla(
    q: Keys,
    k: Keys,
    v: Values,
    g: Keys,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Gated linear attention: each key feature has a decay of its own, whose logarithm is `g`."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        state = state * g.exp()[..., None] + outer(k, v)
        return read(state, q), state

    return recur(step, (q, k, v, g), softmax_scale, initial_state, output_final_state, cu_seqlens)
