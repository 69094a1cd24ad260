from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.sequence._cumsum import EITHER_LAYOUT, sums_within_chunks
from popcorn.kernels.sequence._sequences import CHUNK_SIZE, SCALE


@register_kernel(
    formula="o_t = scale * sum_{i <= t, i in the chunk of t} g_i",
    options={"chunk_size": CHUNK_SIZE, "scale": SCALE},
    sized_by=["chunk_size"],
    **EITHER_LAYOUT,
)
def chunk_local_cumsum(
    g: Float[Tensor, "batch first second width"],
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    head_first: bool = False,
) -> Float[Tensor, "batch first second width"]:
    """A running sum that restarts every `chunk_size` tokens of the sequence: `second` if `head_first`, or `first`."""
    axis = 2 if head_first else 1
    sums = sums_within_chunks(widened(g).transpose(1, axis), chunk_size, reverse, scale)
    return sums.transpose(1, axis).to(g.dtype).contiguous()
