from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear_attention._polynomial import attend, polynomial
from popcorn.kernels.linear_attention._stateful import SCALE, head_dims, scale_for


@register_kernel(
    formula="w_i = 1 + x + x^2 / 2 for x = scale * q . k_i, o = sum_{i <= t} w_i v_i / (sum_{i <= t} w_i + 1e-6)",
    options={"softmax_scale": SCALE},
    # Based 360M.
    **polynomial([head_dims(16, 16, 64)]),
)
def based(
    q: Float[Tensor, "batch seq heads key_dim"],
    k: Float[Tensor, "batch seq heads key_dim"],
    v: Float[Tensor, "batch seq heads value_dim"],
    use_norm: bool = True,
    softmax_scale: float | None = None,
) -> Float[Tensor, "batch seq heads value_dim"]:
    """Causal attention with the exponential replaced by its Taylor series to second order."""
    scale = scale_for(softmax_scale, q)

    def taylor(products: Tensor) -> Tensor:
        scores = products * scale
        return 1 + scores + scores.square() / 2

    return attend(q, k, v, taylor, 1e-6 if use_norm else None)
