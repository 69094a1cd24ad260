from jaxtyping import Float
from torch import Tensor

from popcorn import Projection, Sizes, register_kernel
from popcorn.kernels.linear._mlp import gated_mlp


def _mlp(hidden: int, intermediate: int) -> dict[str, int]:
    return {"hidden": hidden, "intermediate": intermediate}


@register_kernel(
    formula="(silu(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T",
    inputs=dict.fromkeys(("gate_weight", "up_weight", "down_weight"), Projection()),
    sizes=Sizes(
        # Llama 3 8B, Llama 3.2 1B.
        models=[_mlp(4096, 14336), _mlp(2048, 8192)],
        checks={
            "aligned": _mlp(40, 136),
            "odd": _mlp(17, 35),
            "long": _mlp(24, 40),
            "many": _mlp(16, 32),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest")),
        },
        scratch=("...", "intermediate"),
    ),
    rows="...",
)
def swiglu_mlp(
    x: Float[Tensor, "... hidden"],
    gate_weight: Float[Tensor, "intermediate hidden"],
    up_weight: Float[Tensor, "intermediate hidden"],
    down_weight: Float[Tensor, "hidden intermediate"],
) -> Float[Tensor, "... hidden"]:
    """Llama's MLP. The products follow autocast, like `torch.nn.Linear`."""
    return gated_mlp(x, gate_weight.T, up_weight.T, down_weight.T)
