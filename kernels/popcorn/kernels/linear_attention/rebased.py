from jaxtyping import Float
from torch import Tensor

from popcorn import Free, register_kernel
from popcorn.kernels.linear_attention._polynomial import attend, polynomial
from popcorn.kernels.linear_attention._stateful import head_dims


@register_kernel(
    formula="w_i = (q . k_i)^2 / key_dim, o = sum_{i <= t} w_i v_i / (sum_{i <= t} w_i + eps)",
    options={"eps": Free(probe=0.1, low=0.0)},
    # The defaults of FLA's ReBased layer, at a hidden size of 1024.
    **polynomial([head_dims(16, 16, 64)]),
)
def rebased(
    q: Float[Tensor, "batch seq heads key_dim"],
    k: Float[Tensor, "batch seq heads key_dim"],
    v: Float[Tensor, "batch seq heads value_dim"],
    eps: float = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
) -> Float[Tensor, "batch seq heads value_dim"]:
    """Causal attention whose weights are the squared scores."""
    divisor = q.shape[-1] if use_scale else 1
    return attend(q, k, v, lambda products: products.square() / divisor, eps if use_normalize else None)
