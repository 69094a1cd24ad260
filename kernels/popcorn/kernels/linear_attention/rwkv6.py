from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="o = scale * (S + diag(u) k v^T)^T r, then S = diag(exp(w)) S + k v^T",
    # RWKV-6 Finch 1.6B and 7B.
    **stateful([head_dims(32, 64, 64), head_dims(64, 64, 64)], {"w": LogDecay()}, gates=["w"]),
)
def rwkv6(
    r: Keys,
    k: Keys,
    v: Values,
    w: Keys,
    u: Float[Tensor, "heads key_dim"],
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """RWKV-6's time mixing: `w` is the logarithm of the decay, and `u` weighs a token's own key and value."""

    def step(state: Tensor, r: Tensor, k: Tensor, v: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        new = outer(k, v)
        return read(state + u[..., None] * new, r), state * w.exp()[..., None] + new

    return recur(step, (r, k, v, w), softmax_scale, initial_state, output_final_state, cu_seqlens)
