from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._lora import SCALE, adapted, lora_inputs, lora_sizes


def _dims(in_features: int, out_features: int, rank: int) -> dict[str, int]:
    return {"in_features": in_features, "out_features": out_features, "rank": rank}


@register_kernel(
    formula="x @ weight.T + scale * x @ a.T @ b.T",
    inputs=lora_inputs(""),
    options=SCALE,
    # Llama 3 8B's output projection.
    sizes=lora_sizes([""], _dims(4096, 4096, 16), _dims(136, 40, 16), _dims(35, 17, 11), {"dropped": True}),
    rows="...",
    widths=("in_features",),
)
def lora_linear(
    x: Float[Tensor, "... in_features"],
    weight: Float[Tensor, "out_features in_features"],
    a: Float[Tensor, "rank in_features"],
    b: Float[Tensor, "out_features rank"],
    scale: float = 1.0,
    dropped: Float[Tensor, "... in_features"] | None = None,
) -> Float[Tensor, "... out_features"]:
    """A projection with a low-rank adapter, which reads `dropped` in place of `x` if it is given."""
    return adapted(x, [(weight, a, b)], scale, dropped)[0]
