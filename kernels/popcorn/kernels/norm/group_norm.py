from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.norm import EPS
from popcorn.kernels.norm._groups import BY_HEAD, NUM_GROUPS, WHOLE_GROUPS, normalised_groups, whole_groups


@register_kernel(
    formula="(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, with the mean and variance of each group",
    options={"num_groups": NUM_GROUPS, "eps": EPS},
    rules=[WHOLE_GROUPS],
    sizes=Sizes(
        # RWKV-6 1.6B and 7B.
        models=[{"channels": 2048}, {"channels": 4096}],
        checks=dict.fromkeys(("wide", "wide-odd", "widest")),
        fit=whole_groups,
        uses=[BY_HEAD],
    ),
    sized_by=("num_groups",),
    rows="tokens",
    follows_autocast=False,
)
def group_norm(
    x: Float[Tensor, "tokens channels"],
    weight: Float[Tensor, "channels"],
    bias: Float[Tensor, "channels"] | None = None,
    num_groups: int = 1,
    eps: float = 1e-6,
) -> Float[Tensor, "tokens channels"]:
    """Layer normalisation of each of `num_groups` runs of neighbouring channels, token by token."""
    return normalised_groups(widened(x), weight, bias, num_groups, eps).to(x.dtype)
