import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Projection, register_kernel
from popcorn.kernels.linear._float8_layers import empty_result, hard_values, linear, sizes

_WEIGHTS = ("q_weight", "k_weight", "v_weight")


def _dims(*widths: int) -> dict[str, int]:
    return dict(zip(("hidden", "q_features", "k_features", "v_features"), widths, strict=True))


@register_kernel(
    formula="float8_linear(x, cat(q_weight, k_weight, v_weight)), split into q, k and v",
    inputs=dict.fromkeys(_WEIGHTS, Projection()),
    hard_values=hard_values(*_WEIGHTS),
    # Llama 3 8B, Llama 3.2 1B.
    sizes=sizes(
        [_dims(4096, 4096, 1024, 1024), _dims(2048, 2048, 512, 512)], _dims(336, 144, 48, 80), _dims(48, 32, 16, 16)
    ),
    rows="...",
    empty_results=lambda given: tuple(empty_result(given, name) for name in _WEIGHTS),
    emulates=True,
)
def float8_qkv(
    x: Float[Tensor, "... hidden"],
    q_weight: Float[Tensor, "q_features hidden"],
    k_weight: Float[Tensor, "k_features hidden"],
    v_weight: Float[Tensor, "v_features hidden"],
) -> tuple[Float[Tensor, "... q_features"], Float[Tensor, "... k_features"], Float[Tensor, "... v_features"]]:
    """Three projections of one input in float8, whose gradients share their scales."""
    weights = q_weight, k_weight, v_weight
    q, k, v = linear(x, torch.cat(weights), None).split([weight.shape[0] for weight in weights], -1)
    return q.clone(), k.clone(), v.clone()
