import torch
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._mesa import MESA_INPUTS, Moments
from popcorn.kernels.linear_attention._own_state import with_state
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._stateful import results


def _state_shape(given: Arguments) -> tuple[int, ...]:
    return *given["k"].shape[2:], 2 * given["k"].shape[3]


@register_kernel(
    formula="[H G] = exp(g) [H G] + beta k [k v]^T, o = G^T (H + diag(lamb))^-1 q",
    **with_state(
        _state_shape,
        # The defaults of FLA's MesaNet model.
        [{"heads": 16, "key_dim": 128}],
        {
            "aligned": {"heads": 2, "key_dim": 48, "batch": 2, "seq": 83},
            "odd": {"heads": 3, "key_dim": 17, "batch": 2, "seq": 83},
            "broad": {"heads": 1, "key_dim": 128, "batch": 1, "seq": 140},
        },
        {**MESA_INPUTS, "initial_state": Moments()},
        gates=["g", "beta", "lamb"],
        tokens=(1, 16, 1024, 4096),
        options={},
        widths=("key_dim",),
    ),
)
def mesa_net(
    q: Float[Tensor, "batch seq heads key_dim"],
    k: Float[Tensor, "batch seq heads key_dim"],
    v: Float[Tensor, "batch seq heads key_dim"],
    g: Float[Tensor, "batch seq heads"],
    beta: Float[Tensor, "batch seq heads"],
    lamb: Float[Tensor, "heads key_dim"],
    initial_state: Float[Tensor, "states heads key_dim 2*key_dim"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq heads key_dim"]
    | tuple[Float[Tensor, "batch seq heads key_dim"], Float[Tensor, "states heads key_dim 2*key_dim"]]
):
    """MesaNet: what a ridge regression of the values on the keys so far predicts for `q`.

    The state is mesa_net_decode's `h_kk` and `h_kv`, joined along the last axis.
    """
    ridge = widened(lamb).diag_embed()

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        news = (beta[..., None] * k)[..., None] * torch.cat((k, v), -1)[..., None, :]
        state = state * g.exp()[..., None, None] + news
        h_kk, h_kv = state.chunk(2, -1)
        # Unlike solve, it does not wait for the GPU at every token.
        solution = torch.linalg.solve_ex(h_kk + ridge, q[..., None]).result
        return (solution * h_kv).sum(-2), state

    output, state = scan(step, (q, k, v, g, beta), _state_shape({"k": k}), initial_state, cu_seqlens)
    return results(output, state, v, output_final_state)
