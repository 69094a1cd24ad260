from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._gates import Fraction
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._rwkv import OVER_HIDDEN


@register_kernel(formula="k * (1 + (a - 1) * ka)", inputs={"a": Fraction()}, **OVER_HIDDEN)
def rwkv7_k_update(
    k: Float[Tensor, "batch seq hidden"], a: Float[Tensor, "batch seq hidden"], ka: Float[Tensor, "hidden"]
) -> Float[Tensor, "batch seq hidden"]:
    """RWKV-7's replacement key: `ka` says how far the in-context learning rate `a` scales each feature."""
    return (widened(k) * (1 + (widened(a) - 1) * ka)).to(k.dtype)
