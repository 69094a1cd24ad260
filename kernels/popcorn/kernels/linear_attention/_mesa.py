"""Valid values for MesaNet, which solves a least-squares problem at every token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from popcorn import Domain, Uniform
from popcorn.declare.domains import Request
from popcorn.kernels._gates import Fraction, LogDecay, UnitVectors

# Models keep the regulariser above 0.25, which bounds the system's condition.
MESA_INPUTS = {"q": UnitVectors(), "k": UnitVectors(), "g": LogDecay(), "beta": Fraction(), "lamb": Uniform(0.25, 1.5)}


@dataclass(frozen=True)
class Moments(Domain):
    """Sums of k [k v]^T over some tokens, so that the leading square is symmetric and positive semi-definite."""

    tokens: int = 12

    def draw(self, request: Request) -> Tensor:
        *leading, key_dim, width = request.shape
        rows = torch.randn(*leading, self.tokens, width, device=request.device, generator=request.generator())
        rows[..., :key_dim] /= key_dim**0.5
        return (rows[..., :key_dim].mT @ rows / 2).to(request.dtype)

    def varied(self, tensor: Tensor) -> Tensor:
        return tensor * 0.75
