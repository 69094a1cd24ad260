import torch
from torch import Tensor

from popcorn import ArgumentError, Free, register_kernel
from popcorn.kernels.linear_attention._matrix import Edges, Keys, States, Values, outer, read, recur
from popcorn.kernels.linear_attention._stateful import SCALE, head_dims, stateful


def check_layer(layer_idx: int, num_layers: int) -> None:
    """Past the last layer, the decay would be growth."""
    if layer_idx > num_layers:
        raise ArgumentError(
            f"lightning_attn: argument 'layer_idx': expected at most num_layers = {num_layers}, got {layer_idx}"
        )


@register_kernel(
    formula="S = exp(-8 head / heads * (1 - layer_idx / num_layers)) S + k v^T, o = scale * S^T q",
    # MiniMax-Text-01.
    **stateful(
        [head_dims(64, 128, 128)],
        {},
        options={"layer_idx": Free(probe=17, low=0), "num_layers": Free(probe=24, low=1), "softmax_scale": SCALE},
    ),
)
def lightning_attn(
    q: Keys,
    k: Keys,
    v: Values,
    layer_idx: int,
    num_layers: int,
    softmax_scale: float | None = None,
    initial_state: States | None = None,
    output_final_state: bool = False,
    cu_seqlens: Edges | None = None,
) -> Values | tuple[Values, States]:
    """Lightning attention: linear attention with a fixed decay, faster in later heads and in earlier layers."""
    check_layer(layer_idx, num_layers)
    head = torch.arange(q.shape[2], dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    decay = torch.exp(-8 * head / len(head) * (1 - layer_idx / num_layers))

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        state = state * decay[:, None, None] + outer(k, v)
        return read(state, q), state

    return recur(step, (q, k, v), softmax_scale, initial_state, output_final_state, cu_seqlens)
