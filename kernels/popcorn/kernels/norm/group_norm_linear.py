from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.linear._products import NOT_WIDE, projected
from popcorn.kernels.norm import EPS
from popcorn.kernels.norm._fused import LINEAR_INPUTS
from popcorn.kernels.norm._groups import BY_HEAD, NUM_GROUPS, WHOLE_GROUPS, normalised_groups, whole_groups


@register_kernel(
    formula="group_norm(x, norm_weight, norm_bias) @ linear_weight.T + linear_bias",
    inputs=LINEAR_INPUTS,
    options={"num_groups": NUM_GROUPS, "eps": EPS},
    rules=[WHOLE_GROUPS],
    # RWKV-6 1.6B's output projection.
    sizes=Sizes(models=[{"channels": 2048, "out_features": 2048}], checks=NOT_WIDE, fit=whole_groups, uses=[BY_HEAD]),
    sized_by=("num_groups",),
    rows="tokens",
)
def group_norm_linear(
    x: Float[Tensor, "tokens channels"],
    norm_weight: Float[Tensor, "channels"],
    norm_bias: Float[Tensor, "channels"] | None,
    linear_weight: Float[Tensor, "out_features channels"],
    linear_bias: Float[Tensor, "out_features"] | None = None,
    num_groups: int = 1,
    eps: float = 1e-6,
) -> Float[Tensor, "tokens out_features"]:
    """A group norm, then a linear layer."""
    y = normalised_groups(widened(x), norm_weight, norm_bias, num_groups, eps)
    return projected(y.to(x.dtype), linear_weight, linear_bias)
