import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Logits, Sizes, register_kernel
from popcorn.declare.spec import Arguments


def _masked(arguments: Arguments) -> Arguments:
    """As under a sliding window: whole leading blocks are -inf."""
    x = arguments["x"].clone(memory_format=torch.contiguous_format)
    x[..., : x.shape[-1] * 3 // 4] = -torch.inf
    return {"x": x}


@register_kernel(
    formula="exp(x) / sum(exp(x))",
    inputs={"x": Logits()},
    hard_values={"most scores are -inf": _masked},
    # An attention row, a router's experts, a vocabulary.
    sizes=Sizes(models=[{"hidden": width} for width in (4096, 128, 32000)]),
    rows="...",
    follows_autocast=False,
)
def softmax(x: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    """Softmax over the last axis, in the input's dtype even under autocast."""
    return torch.softmax(x, -1, dtype=x.dtype)
