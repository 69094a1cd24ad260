from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import ArgumentError, Choice, Domain, Sizes, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened


def _support(z: Tensor, dim: int) -> Tensor:
    """The threshold is the largest of (the sum of the top k, less 1) / k."""
    totals = z.detach().sort(dim, descending=True).values.cumsum(dim)
    return z > ((totals - 1) / torch.ones_like(totals).cumsum(dim)).amax(dim, keepdim=True)


@dataclass(frozen=True)
class _Scores(Domain):
    """A few win, and the rest stay clear of the threshold, where the gradient jumps."""

    def draw(self, request: Request) -> Tensor:
        scores = request.empty().normal_(0, 0.5, generator=request.generator())
        return scores.where(_support(widened(scores), -1), scores - 0.25)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            "scores near 1e4": tensor + 1e4,
            "equal scores": torch.zeros_like(tensor),
            "the losing scores are -inf": tensor.where(_support(widened(tensor), -1), -torch.inf),
        }


@register_kernel(
    formula="max(x - tau, 0), with tau such that the result sums to 1",
    inputs={"x": _Scores()},
    options={"dim": Choice((-1,))},
    # An attention row, a router's experts.
    sizes=Sizes(
        models=[{"hidden": 4096}, {"hidden": 128}],
        checks={"far": {"...": FAR}, **dict.fromkeys(("wide", "wide-odd", "widest"))},
    ),
    follows_autocast=False,
)
def sparsemax(x: Float[Tensor, "... hidden"], dim: int = -1) -> Float[Tensor, "... hidden"]:
    """The nearest probability distribution along `dim`: like softmax, but with exact zeros."""
    if not (isinstance(dim, int) and -x.dim() <= dim < x.dim()):
        raise ArgumentError(f"sparsemax: argument 'dim': expected an axis of x, which has {x.dim()}, got {dim!r}")
    if x.numel() == 0:
        return x.clone()
    z = widened(x)
    z = z - z.detach().amax(dim, keepdim=True)
    support = _support(z, dim)
    threshold = (z.where(support, 0).sum(dim, keepdim=True) - 1) / support.sum(dim, keepdim=True)
    return ((z.where(support, 0) - threshold) * support).to(x.dtype)
