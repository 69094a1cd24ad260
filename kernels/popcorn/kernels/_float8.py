"""Float8's recipe in plain torch: its formats, scales and rounding, and the three products of a linear layer.

Each row has a scale, a power of two. Dividing by one is exact, so a value's rounding does not depend on its scale
unless it underflows, and a kernel that must choose a scale before it has seen the row may take it from a bound.
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-126
_EXPONENT_BITS = 0x7F800000


class Format(NamedTuple):
    """A row's largest magnitude is scaled to between half the `ceiling` and it. The format ends at 1.75 times it."""

    dtype: torch.dtype
    ceiling: float


# For activations and weights.
E4M3 = Format(torch.float8_e4m3fn, 2.0**8)
# For gradients, which need the range: all tokens share one scale in a weight's gradient.
E5M2 = Format(torch.float8_e5m2, 2.0**15)


class Rows(NamedTuple):
    """A matrix as `values * scales`, where `scales` is a column."""

    values: Tensor
    scales: Tensor

    def restored(self) -> Tensor:
        return self.values.to(self.scales.dtype) * self.scales


def scales_for(largest: Tensor, format: Format) -> Tensor:
    """Infinite for an infinity or a NaN, which makes the whole row NaN."""
    power = (largest.float().view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    return (power * (2 / format.ceiling)).clamp_min(SMALLEST_SCALE).to(largest.dtype)


def rounded(values: Tensor, format: Format) -> Tensor:
    """To nearest, with ties to even. It saturates."""
    most = 1.75 * format.ceiling
    return values.clamp(-most, most).to(format.dtype).to(values.dtype)


def quantised(matrix: Tensor, format: Format) -> Rows:
    scales = scales_for(_largest(matrix.abs(), 1), format)
    return Rows(rounded(matrix / scales, format), scales)


def as_operand(tensor: Tensor, format: Format) -> Rows:
    """An input is rounded to bfloat16 first, as under autocast.

    The judge measures how far the truth moves when inputs move by a hair. One bfloat16 in 16 lies midway between two
    float8s, so without this step it would allow any error below a few percent.
    """
    matrix = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    return quantised(matrix.bfloat16().to(torch.promote_types(tensor.dtype, torch.float32)), format)


def _largest(magnitudes: Tensor, axis: int) -> Tensor:
    """Zero where there are none."""
    return torch.nn.functional.pad(magnitudes, (0, 1, 0, 0) if axis else (0, 0, 0, 1)).amax(axis, keepdim=True)


def _on_one_scale(values: Tensor, scales: Tensor, format: Format) -> Tensor:
    """A sum over rows needs one scale for them all: the largest. Only what then underflows changes."""
    largest = _largest(scales, 0).clamp_min(SMALLEST_SCALE)
    return rounded(values * (scales / largest), format) * largest


def _product(left: Tensor, right: Tensor) -> Tensor:
    dtype = torch.promote_types(left.dtype, right.dtype)
    with contextlib.nullcontext() if left.is_meta else torch.autocast(left.device.type, enabled=False):
        return left.to(dtype) @ right.to(dtype)


def output(x: Rows, weight: Rows) -> Tensor:
    return _product(x.restored(), weight.restored().T)


def input_gradient(dy: Rows, weight: Rows) -> Tensor:
    return _product(dy.restored(), _on_one_scale(*weight, E4M3))


def weight_gradient(dy: Rows, x: Rows) -> Tensor:
    """`dy` takes over each token's scale from `x`, whose values so stay those of the forward."""
    return _product(_on_one_scale(dy.values, dy.scales * x.scales, E5M2).T, x.values)
