"""Queries and keys that several value heads share, and that an op may normalise itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from popcorn import Activation
from popcorn.declare.domains import Request
from popcorn.kernels._gates import UnitVectors
from popcorn.kernels._precision import widened

NORM_EPS = 1e-6


def for_value_heads(x: Tensor, value_heads: int, normalize: bool) -> Tensor:
    """Queries or keys, with a head for each value head. Normalising widens them."""
    if normalize:
        x = widened(x)
        x = x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
    return x if x.shape[2] == value_heads else widened(x).repeat_interleave(value_heads // x.shape[2], 2)


@dataclass(frozen=True)
class UnitUnlessNormalized(UnitVectors):
    """Keys of any length under `normalize_qk`, so that an implementation that skips their norm fails."""

    follows_options: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        return Activation().draw(request) if request.options["normalize_qk"] else super().draw(request)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return Activation().hard_values(tensor, options) if options["normalize_qk"] else {}
