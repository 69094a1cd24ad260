from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._products import RightFactor, product_sizes

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": F.leaky_relu,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@register_kernel(
    formula="activation(a @ b)",
    inputs={"b": RightFactor()},
    # Llama 3 8B's query projection, and GPT-2's first MLP layer.
    sizes=product_sizes(("inner", "cols"), (4096, 4096), (768, 3072)),
    rows="rows",
)
def matmul(
    a: Float[Tensor, "rows inner"],
    b: Float[Tensor, "inner cols"],
    activation: Literal["", "leaky_relu", "relu", "sigmoid", "tanh"] = "",
) -> Float[Tensor, "rows cols"]:
    """A matrix product in the dtype of `a`, then an activation. The slope of "leaky_relu" is 0.01."""
    product = a @ b.to(a.dtype)
    return _ACTIVATIONS[activation](product) if activation else product
