from typing import Literal

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Projection, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.linear._decoding import product, step_sizes


def _dims(hidden: int, intermediate: int) -> dict[str, int]:
    return {"hidden": hidden, "intermediate": intermediate}


@register_kernel(
    formula="activation(x @ gate_weight.T) * (x @ up_weight.T)",
    inputs=dict.fromkeys(("gate_weight", "up_weight"), Projection()),
    # Llama 3 8B and Llama 3.2 1B.
    sizes=step_sizes([_dims(4096, 14336), _dims(2048, 8192)], _dims(2184, 72), _dims(35, 19), {"gate": "geglu"}),
    rows="...",
    widths=("hidden",),
    follows_autocast=False,
)
def decode_glu(
    x: Float[Tensor, "... hidden"],
    gate_weight: Float[Tensor, "intermediate hidden"],
    up_weight: Float[Tensor, "intermediate hidden"],
    gate: Literal["swiglu", "geglu"] = "swiglu",
) -> Float[Tensor, "... intermediate"]:
    """A gated MLP up to its down projection, for the few rows of a decoding step, in the dtype of `x`."""
    a, b = widened(product(x, gate_weight)), widened(product(x, up_weight))
    return ((F.silu(a) if gate == "swiglu" else F.gelu(a, approximate="tanh")) * b).to(x.dtype)
