from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._lora import SCALE, adapted, lora_inputs, lora_sizes

_PREFIXES = ("q_", "k_", "v_")


def _dims(*sizes: int) -> dict[str, int]:
    names = ("hidden", "q_features", "k_features", "v_features", "q_rank", "k_rank", "v_rank")
    return dict(zip(names, sizes, strict=True))


@register_kernel(
    formula="x @ weight.T + scale * x @ a.T @ b.T, for each of q, k and v",
    inputs=lora_inputs(*_PREFIXES),
    options=SCALE,
    sizes=lora_sizes(
        _PREFIXES,
        # Llama 3 8B.
        model=_dims(4096, 4096, 1024, 1024, 16, 16, 16),
        aligned=_dims(136, 72, 24, 40, 16, 8, 24),
        odd=_dims(35, 33, 17, 19, 11, 12, 9),
    ),
    rows="...",
    widths=("hidden",),
)
def lora_qkv(
    x: Float[Tensor, "... hidden"],
    q_weight: Float[Tensor, "q_features hidden"],
    q_a: Float[Tensor, "q_rank hidden"],
    q_b: Float[Tensor, "q_features q_rank"],
    k_weight: Float[Tensor, "k_features hidden"],
    k_a: Float[Tensor, "k_rank hidden"],
    k_b: Float[Tensor, "k_features k_rank"],
    v_weight: Float[Tensor, "v_features hidden"],
    v_a: Float[Tensor, "v_rank hidden"],
    v_b: Float[Tensor, "v_features v_rank"],
    scale: float = 1.0,
) -> tuple[Float[Tensor, "... q_features"], Float[Tensor, "... k_features"], Float[Tensor, "... v_features"]]:
    """Three projections of one input, each with a low-rank adapter."""
    q, k, v = adapted(x, [(q_weight, q_a, q_b), (k_weight, k_a, k_b), (v_weight, v_a, v_b)], scale)
    return q, k, v
