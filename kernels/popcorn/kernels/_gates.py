"""Valid values for the keys and gates of sequence models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import Domain
from popcorn.declare.domains import Request


def _normal(request: Request) -> Tensor:
    return request.empty(torch.float32).normal_(generator=request.generator())


@dataclass(frozen=True)
class UnitVectors(Domain):
    """Of length 1 along the last axis, without which a delta rule diverges."""

    def draw(self, request: Request) -> Tensor:
        return F.normalize(_normal(request), dim=-1).to(request.dtype)


@dataclass(frozen=True)
class Along(Domain):
    """The `UnitVectors` of the argument `other`, with each feature shrunk, times `sign`. That keeps a state bounded."""

    other: str
    sign: float = 1.0

    def draw(self, request: Request) -> Tensor:
        direction = F.normalize(_normal(replace(request, name=self.other)), dim=-1)
        return (self.sign * direction * _normal(request).sigmoid()).to(request.dtype)


@dataclass(frozen=True)
class PositiveFeatures(Domain):
    """As the feature map elu + 1 gives, so that a sum of scores can be divided by."""

    def draw(self, request: Request) -> Tensor:
        return (F.elu(_normal(request)) + 1).to(request.dtype)


@dataclass(frozen=True)
class LogDecay(Domain):
    """The logarithm of a forget gate: at most 0. A state lasts for about `memory` tokens."""

    memory: float = 16.0

    def draw(self, request: Request) -> Tensor:
        return (F.logsigmoid(_normal(request)) / self.memory).to(request.dtype)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"no decay": torch.zeros_like(tensor), "strong decay": tensor * (4 * self.memory)}


@dataclass(frozen=True)
class Fraction(Domain):
    """Between 0 and 1, as a sigmoid gives."""

    def draw(self, request: Request) -> Tensor:
        return _normal(request).sigmoid().to(request.dtype)

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"{name} is 1": torch.ones_like(tensor)}
