import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, Uniform, register_kernel
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened
from popcorn.kernels.linear._products import NOT_WIDE, RightFactor
from popcorn.kernels.positional import batch_and_seq


@register_kernel(
    formula="(relu((x + (previous(x) - x) * x_k) @ key_weight)^2 @ value_weight, x[:, -1])",
    inputs={"x_k": Uniform(0.0, 1.0), "key_weight": RightFactor(), "value_weight": RightFactor()},
    sizes=Sizes(
        # RWKV-7 1.5B and 0.1B.
        models=[{"hidden": 2048, "intermediate": 8192}, {"hidden": 768, "intermediate": 3072}],
        lengths=batch_and_seq,
        checks=NOT_WIDE
        | {"many": {"hidden": 16, "intermediate": 24, "batch": 2**16 + 1, "seq": 2}, "far": {"seq": FAR}},
        scratch=("batch", "seq", "intermediate"),
    ),
    lengths=("batch", "seq"),
    rows="batch",
)
def rwkv7_channel_mixing(
    x: Float[Tensor, "batch seq hidden"],
    x_prev: Float[Tensor, "batch hidden"],
    x_k: Float[Tensor, "hidden"],
    key_weight: Float[Tensor, "hidden intermediate"],
    value_weight: Float[Tensor, "intermediate hidden"],
) -> tuple[Float[Tensor, "batch seq hidden"], Float[Tensor, "batch hidden"]]:
    """RWKV-7's MLP, where `x_prev` is the token before the first. Also returns the next call's `x_prev`."""
    wide = widened(x)
    previous = torch.cat((x_prev[:, None].to(wide.dtype), wide), 1)[:, :-1]
    key = ((wide + (previous - wide) * x_k).to(x.dtype) @ key_weight.to(x.dtype)).relu()
    last = x[:, -1] if x.shape[1] else x_prev
    return (key * key) @ value_weight.to(x.dtype), last.to(x.dtype, copy=True)
