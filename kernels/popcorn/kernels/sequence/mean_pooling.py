import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.sequence._sequences import CHUNK_SIZE, TRAINING_TOKENS, head_checks, in_chunks, sequence_sizes


@register_kernel(
    formula="o_c = mean_{t in chunk c} x_t",
    options={"chunk_size": CHUNK_SIZE},
    sized_by=["chunk_size"],
    # The keys of the Native Sparse Attention paper's 27B model.
    sizes=sequence_sizes([{"heads": 4, "width": 192}], head_checks("width"), tokens=TRAINING_TOKENS),
    lengths=("batch", "seq"),
    rows="batch",
    follows_autocast=False,
)
def mean_pooling(
    x: Float[Tensor, "batch seq heads width"], chunk_size: int
) -> Float[Tensor, "batch chunks heads width"]:
    """The mean of every `chunk_size` tokens. A short last chunk is the mean of the tokens that it has."""
    sums = in_chunks(widened(x), chunk_size).sum(2)
    counts = (x.shape[1] - chunk_size * torch.arange(sums.shape[1], device=x.device)).clamp(max=chunk_size)
    return (sums / counts[:, None, None]).to(x.dtype)
