from jaxtyping import Float, Int
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import LogDecay
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._stateful import head_dims, results, scale_for, stateful


@register_kernel(
    formula="S = diag(exp(g)) S + k v^T, o = scale * S^T q",
    # GLA 1.3B and 340M.
    **stateful([head_dims(4, 256, 512), head_dims(4, 128, 256)], {"g": LogDecay()}, gates=["g"]),
)
def gla(
    q: Float[Tensor, "batch seq heads key_dim"],
    k: Float[Tensor, "batch seq heads key_dim"],
    v: Float[Tensor, "batch seq heads value_dim"],
    g: Float[Tensor, "batch seq heads key_dim"],
    softmax_scale: float | None = None,
    initial_state: Float[Tensor, "states heads key_dim value_dim"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq heads value_dim"]
    | tuple[Float[Tensor, "batch seq heads value_dim"], Float[Tensor, "states heads key_dim value_dim"]]
):
    """Gated linear attention: each key feature has a decay of its own, whose logarithm is `g`."""

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        state = state * g.exp()[..., None] + k[..., None] * v[..., None, :]
        return (q[..., None, :] @ state).squeeze(-2), state

    output, state = scan(step, (q, k, v, g), (*k.shape[2:], v.shape[3]), initial_state, cu_seqlens)
    return results(output * scale_for(softmax_scale, q), state, v, output_final_state)
