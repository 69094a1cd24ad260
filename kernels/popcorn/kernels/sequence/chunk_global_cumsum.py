from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.sequence._cumsum import EITHER_LAYOUT, running_sum
from popcorn.kernels.sequence._sequences import SCALE


@register_kernel(formula="o_t = scale * sum_{i <= t} s_i", options={"scale": SCALE}, **EITHER_LAYOUT)
def chunk_global_cumsum(
    s: Float[Tensor, "batch first second width"],
    reverse: bool = False,
    scale: float | None = None,
    head_first: bool = False,
) -> Float[Tensor, "batch first second width"]:
    """A running sum over the whole sequence, which is `second` if `head_first`, and `first` otherwise."""
    return running_sum(widened(s), 2 if head_first else 1, reverse, scale).to(s.dtype)
