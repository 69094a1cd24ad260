from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels.linear_attention._matrix import Edges, Keys, Scalars, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = exp(g) S + k v^T, o = scale * S^T q",
    # Mamba-2 1.3B, and GLA 1.3B.
    **stateful([head_dims(64, 128, 64), head_dims(4, 256, 512)], {"g": LogDecay()}, gates=["g"]),
)
def simple_gla(
    q: Keys,
    k: Keys,
    v: Values,
    g: Scalars,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Gated linear attention with one decay for each head and token, whose logarithm is `g`."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        state = state * g.exp()[..., None, None] + outer(k, v)
        return read(state, q), state

    return recur(step, (q, k, v, g), softmax_scale, initial_state, output_final_state, cu_seqlens)
