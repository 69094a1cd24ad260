from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear_attention._kda import LOWER_BOUND, PARAMETERS, USES, log_decay, models
from popcorn.kernels.sequence._cumsum import sums_within_chunks
from popcorn.kernels.sequence._sequences import CHUNK_SIZE, SCALE, TRAINING_TOKENS, head_checks, sequence_sizes


@register_kernel(
    formula="chunk_local_cumsum(kda_gate(g, A_log, dt_bias, lower_bound), chunk_size) * scale",
    inputs=PARAMETERS,
    options={"chunk_size": CHUNK_SIZE, "scale": SCALE, "lower_bound": LOWER_BOUND},
    sized_by=["chunk_size"],
    sizes=sequence_sizes(models("width"), head_checks("width"), tokens=TRAINING_TOKENS, uses=USES),
    lengths=("batch", "seq"),
    widths=("width",),
    rows="batch",
    follows_autocast=False,
)
def kda_gate_cumsum(
    g: Float[Tensor, "batch seq heads width"],
    A_log: Float[Tensor, "heads"],
    chunk_size: int,
    scale: float | None = None,
    dt_bias: Float[Tensor, "heads width"] | None = None,
    lower_bound: float | None = None,
) -> Float[Tensor, "batch seq heads width"]:
    """Kimi Delta Attention's log forget gate, summed from the start of each chunk."""
    sums = sums_within_chunks(log_decay(g, A_log, dt_bias, lower_bound), chunk_size, False, scale)
    return sums.to(g.dtype).contiguous()
