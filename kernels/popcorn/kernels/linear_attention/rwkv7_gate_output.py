from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.sequence._sequences import head_checks, sequence_sizes


@register_kernel(
    formula="(o + sum(r * k * r_k) * v) * g",
    inputs={"r_k": Parameter(mean=0.0, std=0.2)},
    sizes=sequence_sizes(
        # RWKV-7 1.5B and 2.9B.
        [{"heads": 32, "head_dim": 64}, {"heads": 40, "head_dim": 64}],
        head_checks("head_dim") | {"huge": None},
    ),
    lengths=("batch", "seq"),
    rows="batch",
    follows_autocast=False,
)
def rwkv7_gate_output(
    o: Float[Tensor, "batch seq heads head_dim"],
    r: Float[Tensor, "batch seq heads head_dim"],
    k: Float[Tensor, "batch seq heads head_dim"],
    r_k: Float[Tensor, "heads head_dim"],
    v: Float[Tensor, "batch seq heads head_dim"],
    g: Float[Tensor, "batch seq heads head_dim"],
) -> Float[Tensor, "batch seq heads head_dim"]:
    """Adds the current token's bonus to RWKV-7's output, then gates it."""
    bonus = (widened(r) * k * r_k).sum(-1, keepdim=True)
    return ((o + bonus * v) * g).to(o.dtype)
