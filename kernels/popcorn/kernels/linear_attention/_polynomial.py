"""Causal attention whose weights are a polynomial of the scores."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from popcorn import Sizes
from popcorn.declare.spec import Dims
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._own_state import only
from popcorn.kernels.linear_attention._scan import no_autocast
from popcorn.kernels.linear_attention._stateful import head_dims, sequence_lengths

# The first two cross a block of 128 queries.
CHECKS = {
    "aligned": head_dims(2, 16, 80) | {"batch": 2, "seq": 147},
    "odd": head_dims(3, 17, 19) | {"batch": 2, "seq": 147},
    "long": head_dims(1, 16, 32) | {"batch": 1, "seq": 1100},
    "broad": head_dims(2, 128, 256) | {"batch": 1, "seq": 147},
    "many": head_dims(16, 16, 16) | {"batch": 4100, "seq": 2},
}


def polynomial(models: Sequence[Dims]) -> dict[str, Any]:
    """`register_kernel`'s keywords."""
    scores = ("batch", "heads", "seq", "seq")
    return {
        "sizes": Sizes(models, sequence_lengths, only(CHECKS), scratch=scores, tokens=(256, 1024, 8192)),
        "lengths": ("batch", "seq"),
        "rows": "batch",
        "follows_autocast": False,
        "slack": (4.0, "a kernel rounds the weights to the inputs' dtype before it multiplies by the values"),
    }


def attend(q: Tensor, k: Tensor, v: Tensor, weigh: Callable[[Tensor], Tensor], eps: float | None) -> Tensor:
    """With `eps`, each query's weights are divided by that plus their sum."""
    queries, keys, values = (widened(tensor).transpose(1, 2) for tensor in (q, k, v))
    with no_autocast(q):
        weights = weigh(queries @ keys.mT).tril()
        output = weights @ values
    if eps is not None:
        output = output / (weights.sum(-1, keepdim=True) + eps)
    return output.transpose(1, 2).to(v.dtype).contiguous()
