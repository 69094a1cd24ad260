"""What the linear layers in float8 share: the reference's autograd, and the values on which quantisers go wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn import Sizes, Use
from popcorn.declare.spec import Arguments, Dims
from popcorn.kernels import _float8
from popcorn.kernels._float8 import E4M3, E5M2, as_operand
from popcorn.kernels._precision import common_dtype

# No format's range reaches from it down to the other values.
_HUGE = 2.0**20


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _float8.output(as_operand(x, E4M3), as_operand(weight, E4M3))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), gradient = ctx.saved_tensors, as_operand(dy, E5M2)
        for_x, for_weight = ctx.needs_input_grad
        return (
            _float8.input_gradient(gradient, as_operand(weight, E4M3)).view(x.shape).to(x.dtype) if for_x else None,
            _float8.weight_gradient(gradient, as_operand(x, E4M3)).to(weight.dtype) if for_weight else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y: Tensor = _Linear.apply(x, weight).view(*x.shape[:-1], weight.shape[0])
    dtype = common_dtype(x, weight)
    return (y if bias is None else y + bias.to(dtype)).to(dtype)


def empty_result(given: Arguments, weight: str) -> Tensor:
    """A compiler must not trace these references: it may skip a rounding, and an exported one loses its backward."""
    weights = [tensor for name, tensor in given.items() if name.endswith("weight")]
    x: Tensor = given["x"]
    return x.new_empty((*x.shape[:-1], given[weight].shape[0]), dtype=common_dtype(x, *weights))


def _with_outlier(tensor: Tensor) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[-1] = min(_HUGE, torch.finfo(tensor.dtype).max / 64)
    return changed


def _without_last_column(weight: Tensor) -> Tensor:
    return torch.nn.functional.pad(weight[:, :-1], (0, 1))


def hard_values(*weights: str, outlying: bool = True) -> dict[str, Callable[[Arguments], Arguments]]:
    """`weights` read `x`. An outlier in a result would hide what became of the rest, so some meet only zeros."""
    first = weights[0]
    values: dict[str, Callable[[Arguments], Arguments]] = {
        "x is all zeros": lambda given: {"x": torch.zeros_like(given["x"])},
        "a weight is all zeros": lambda given: {first: torch.zeros_like(given[first])},
        "one huge outlier in x": lambda given: {"x": _with_outlier(given["x"])},
        "one huge outlier in x, which meets only zeros": lambda given: (
            {"x": _with_outlier(given["x"])} | {name: _without_last_column(given[name]) for name in weights}
        ),
    }
    if outlying:
        values["one huge outlier in a weight"] = lambda given: {first: _with_outlier(given[first])}
    return values


def sizes(
    models: list[Dims], aligned: Dims, thin: Dims, *variants: dict[str, Any], scratch: tuple[str, ...] = ()
) -> Sizes:
    """Scaled products take only widths that 16 divides."""
    checks = {"aligned": aligned, "long": aligned, "many": thin}
    unchecked = dict.fromkeys(("odd", "broad", "wide", "wide-odd", "widest"))
    uses = [Use(changes, mixed_at=("aligned",)) for changes in ({}, *variants)]
    return Sizes(models, checks=checks | unchecked, scratch=scratch, tokens=(16, 4096), uses=uses)
