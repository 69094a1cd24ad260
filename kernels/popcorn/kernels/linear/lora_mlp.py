from typing import Literal

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import register_kernel
from popcorn.kernels.linear._lora import SCALE, adapted, lora_inputs, lora_sizes

_PREFIXES = ("gate_", "up_", "down_")


def _dims(*sizes: int) -> dict[str, int]:
    return dict(zip(("hidden", "intermediate", "gate_rank", "up_rank", "down_rank"), sizes, strict=True))


@register_kernel(
    formula="down(activation(gate(x)) * up(x)), where each is x @ weight.T + scale * x @ a.T @ b.T",
    inputs=lora_inputs(*_PREFIXES),
    options=SCALE,
    sizes=lora_sizes(
        _PREFIXES,
        # Llama 3 8B.
        model=_dims(4096, 14336, 16, 16, 16),
        aligned=_dims(40, 136, 16, 8, 24),
        odd=_dims(17, 35, 11, 12, 9),
        variant={"gate": "geglu"},
        scratch=("...", "intermediate"),
    ),
    rows="...",
    widths=("hidden", "intermediate"),
)
def lora_mlp(
    x: Float[Tensor, "... hidden"],
    gate_weight: Float[Tensor, "intermediate hidden"],
    gate_a: Float[Tensor, "gate_rank hidden"],
    gate_b: Float[Tensor, "intermediate gate_rank"],
    up_weight: Float[Tensor, "intermediate hidden"],
    up_a: Float[Tensor, "up_rank hidden"],
    up_b: Float[Tensor, "intermediate up_rank"],
    down_weight: Float[Tensor, "hidden intermediate"],
    down_a: Float[Tensor, "down_rank intermediate"],
    down_b: Float[Tensor, "hidden down_rank"],
    scale: float = 1.0,
    gate: Literal["swiglu", "geglu"] = "swiglu",
) -> Float[Tensor, "... hidden"]:
    """A gated MLP with a low-rank adapter on each projection. `gate` names the op that joins the first two."""
    a, b = adapted(x, [(gate_weight, gate_a, gate_b), (up_weight, up_a, up_b)], scale)
    hidden = (F.silu(a) if gate == "swiglu" else F.gelu(a, approximate="tanh")) * b
    return adapted(hidden, [(down_weight, down_a, down_b)], scale)[0]
