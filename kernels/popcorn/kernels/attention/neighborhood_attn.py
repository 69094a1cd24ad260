import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import Activation, Choice, Defaulted, Rule, Sizes, register_kernel
from popcorn.kernels._precision import widened
from popcorn.kernels.positional import batch_and_seq

Heads = Float[Tensor, "batch heads seq head_dim"]


@dataclass(frozen=True)
class _QueriesOrKeys(Activation):
    """Scores multiply two of these, so an activation's hard values would make every softmax one-hot."""

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"q and k have deviation 3": tensor * 3, "values near 1e-4": tensor * 1e-4}


def _heads(heads: int, head_dim: int) -> dict[str, int]:
    return {"heads": heads, "head_dim": head_dim}


@register_kernel(
    formula="softmax(q @ k.T * softmax_scale) @ v, over the keys at i + dilation * j for |j| <= kernel_size // 2",
    inputs={"q": _QueriesOrKeys(), "k": _QueriesOrKeys()},
    options={
        "kernel_size": Choice((7,)),
        "dilation": Choice((1, 2)),
        "softmax_scale": Defaulted(off=None, on=0.1, probe=0.05),
    },
    rules=[Rule("kernel_size", "an odd number", lambda dims: dims["kernel_size"] % 2 == 1)],
    sizes=Sizes(
        # The heads of BERT base, and of NAT-Tiny's third stage.
        models=[_heads(12, 64), _heads(8, 32)],
        lengths=batch_and_seq,
        checks={
            "aligned": _heads(3, 40),
            "odd": _heads(2, 17),
            "long": _heads(2, 32),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest", "many", "huge")),
        },
        tokens=(256, 1024, 4096),
    ),
    lengths=("batch", "seq"),
    rows="batch",
    sized_by=("kernel_size", "dilation"),
    follows_autocast=False,
    slack=(2.0, "kernels round the scores and the probabilities to half precision between their two products"),
)
def neighborhood_attn(
    q: Heads, k: Heads, v: Heads, kernel_size: int = 7, dilation: int = 1, softmax_scale: float | None = None
) -> Heads:
    """Attention to a centred window of keys. At either end of the sequence the window is cut short, not shifted."""
    seq, reach = q.shape[2], kernel_size // 2 * dilation

    def neighbours(x: Tensor) -> list[Tensor]:
        padded = F.pad(widened(x), (0, 0, reach, reach))
        return [padded.narrow(-2, place * dilation, seq) for place in range(kernel_size)]

    queries = widened(q) * (1 / math.sqrt(max(q.shape[3], 1)) if softmax_scale is None else softmax_scale)
    scores = torch.stack([(queries * key).sum(-1, keepdim=True) for key in neighbours(k)])
    outside = torch.stack(neighbours(q.new_ones(1, 1, seq, 1))) == 0
    weights = scores.masked_fill(outside, -torch.inf).softmax(0)
    terms: list[Tensor] = [weight * value for weight, value in zip(weights, neighbours(v), strict=True)]
    return sum(terms[1:], terms[0]).to(q.dtype)
