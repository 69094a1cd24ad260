import torch
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import head_dims, stateful


@register_kernel(
    formula="S = (1 - 2^(-5 - head)) S + k v^T, o = scale * S^T q",
    # RetNet 1.3B.
    **stateful([head_dims(8, 256, 512)], {}),
)
def retention(
    q: Keys,
    k: Keys,
    v: Values,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """RetNet's retention: linear attention with a fixed decay, which is slower in each later head."""
    head = torch.arange(q.shape[2], dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    decay = 1 - torch.exp2(-5 - head)

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        state = state * decay[:, None, None] + outer(k, v)
        return read(state, q), state

    return recur(step, (q, k, v), softmax_scale, initial_state, output_final_state, cu_seqlens)
