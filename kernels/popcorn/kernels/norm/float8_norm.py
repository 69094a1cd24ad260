import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Free, Sizes, Use, register_kernel
from popcorn.kernels._float8_copies import wrong_copy
from popcorn.kernels._precision import widened
from popcorn.kernels.norm import EPS, working_dtype

_USES = [Use({}, mixed_at=("aligned",), projected=("x",)), Use({"residual": False}, mixed_at=("aligned",))]


@register_kernel(
    formula="h = x + residual; (h / sqrt(mean(h^2) + eps) * (offset + weight), h)",
    options={"eps": EPS, "offset": Free(probe=1.0)},
    # Llama 3 8B, Llama 3.2 1B.
    sizes=Sizes(
        models=[{"hidden": 4096}, {"hidden": 2048}],
        checks={"broad": {"hidden": 8176}, **dict.fromkeys(("wide", "wide-odd", "widest"))},
        tokens=(16, 4096),
        uses=_USES,
    ),
    rows="...",
    follows_autocast=False,
    emulates=True,
    flaw_in=wrong_copy,
)
def float8_norm(
    x: Float[Tensor, "... hidden"],
    residual: Float[Tensor, "... hidden"] | None,
    weight: Float[Tensor, "hidden"],
    eps: float = 1e-6,
    offset: float = 0.0,
) -> tuple[Float[Tensor, "... hidden"], Float[Tensor, "... hidden"] | None]:
    """`add_rms_norm` between layers in float8: a kernel's norm and gradient carry their float8 copies to those."""
    total = x if residual is None else x + residual
    scale = widened(weight) + offset if offset else weight
    dtype = working_dtype(total, scale)
    y = F.rms_norm(total.to(dtype), list(weight.shape), scale.to(dtype), eps).to(total.dtype)
    return y, None if residual is None else total
