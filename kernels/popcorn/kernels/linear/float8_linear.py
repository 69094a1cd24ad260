from jaxtyping import Float
from torch import Tensor

from popcorn import Parameter, Projection, register_kernel
from popcorn.kernels.linear._float8_layers import empty_result, hard_values, linear, sizes


def _dims(hidden: int, out_features: int) -> dict[str, int]:
    return {"hidden": hidden, "out_features": out_features}


@register_kernel(
    formula="e4m3(x) @ e4m3(weight).T + bias, and both gradients from e5m2(dy)",
    inputs={"weight": Projection(), "bias": Parameter(mean=0.0)},
    hard_values=hard_values("weight"),
    # The attention's output in Llama 3 8B and Llama 3.2 1B.
    sizes=sizes([_dims(4096, 4096), _dims(2048, 2048)], _dims(336, 144), _dims(48, 32), {"bias": True}),
    rows="...",
    empty_results=lambda given: empty_result(given, "weight"),
    emulates=True,
)
def float8_linear(
    x: Float[Tensor, "... hidden"],
    weight: Float[Tensor, "out_features hidden"],
    bias: Float[Tensor, "out_features"] | None = None,
) -> Float[Tensor, "... out_features"]:
    """A linear layer whose three products are in float8, with a power of two as each token's and each row's scale."""
    return linear(x, weight, bias)
