"""BitNet b1.58's linear layer: int8 activations, ternary weights, and gradients that pass straight through both.

A value on a rounding edge may land on either side, which in float32 looks like a gross error. So these domains draw
values that keep off the edges, and the judge needs no slack.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn import Activation, Domain, Parameter, Projection, Use
from popcorn.declare.domains import Request
from popcorn.kernels._precision import widened
from popcorn.kernels.linear._products import projected
from popcorn.kernels.norm._fused import norm_then_linear, normalised

_SMALLEST_SCALE = 1e-5
_DISTINCT_ROWS = 251


def _shuffles(values: Tensor, count: int, request: Request) -> Tensor:
    ranks = torch.rand(count, len(values), device=request.device, generator=request.generator())
    return values[ranks.argsort()].to(request.dtype)


def _cycled(levels: tuple[float, ...], request: Request) -> Tensor:
    places = torch.arange(request.shape[-1], device=request.device) % len(levels)
    return torch.tensor(levels, device=request.device)[places]


@dataclass(frozen=True)
class FewValues(Domain):
    """A vector of these values, in random order."""

    levels: tuple[float, ...]

    def draw(self, request: Request) -> Tensor:
        return _shuffles(_cycled(self.levels, request), 1, request)[0]

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        return Parameter().hard_values(tensor, options)


@dataclass(frozen=True)
class ShuffledRows(Activation):
    """Each row shuffles the same few values and scales them by 1, 2 or 4, so few numbers are rounded at any size.

    One outlier a row, as real activations have, makes the int8 steps coarse enough to show in bfloat16.
    """

    levels: tuple[float, ...] = (-1.43, -0.83, -0.29, 0.17, 0.59, 1.09, 1.61)
    outlier: float = 12.3

    def draw(self, request: Request) -> Tensor:
        values = _cycled(self.levels, request)
        values[:1] = self.outlier
        rows = _shuffles(values, _DISTINCT_ROWS, request)
        rows *= 2 ** (torch.arange(_DISTINCT_ROWS, device=request.device)[:, None] % 3)
        return rows[torch.arange(request.shape[0], device=request.device) % _DISTINCT_ROWS]

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        values = super().hard_values(tensor, options)
        # Centring these cancels so many digits that some value is always within error of an edge.
        values.pop("values around 1000", None)
        return values


@dataclass(frozen=True)
class ClearOfTheEdge(Projection):
    """No weight is so near half the mean magnitude that float32 could round it either way."""

    def draw(self, request: Request) -> Tensor:
        weight = super().draw(request)
        size = widened(weight).abs()
        return weight.masked_fill_((size / size.mean() - 0.5).abs() < 1e-4, 0)


NORM_INPUTS = {"x": ShuffledRows(), "norm_weight": FewValues((0.71, 1.03, 1.37)), "norm_bias": FewValues((-0.23, 0.31))}
# The attention and MLP projections of BitNet b1.58 2B4T.
BITNET = ((2560, 2560), (2560, 6912))


def norm_then_quantised_linear(uses: tuple[Use, ...] = ()) -> dict[str, Any]:
    declaration = norm_then_linear(*BITNET, uses=uses)
    return declaration | {"inputs": declaration["inputs"] | NORM_INPUTS | {"linear_weight": ClearOfTheEdge()}}


def _rounded(values: Tensor, step: Tensor, most: int) -> Tensor:
    """Each value as a multiple of `step`, with the gradient of the identity."""
    fixed = values.detach()
    return (fixed / step).round().clamp(-most, most) * step + (values - fixed)


def quantised_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centred: bool,
) -> Tensor:
    y, weight = normalised(widened(x), norm_weight, norm_bias, eps, centred), widened(weight)
    largest = y.detach().abs().amax(-1, keepdim=True).clamp_min(_SMALLEST_SCALE)
    typical = weight.detach().abs().mean().clamp_min(_SMALLEST_SCALE)
    return projected(_rounded(y, largest / 127, 127).to(x.dtype), _rounded(weight, typical, 1), bias)
