"""Small pieces that kernels share, each of which also works in Triton's interpreter."""

import os
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes"))
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# A running maximum starts here, not at -inf, so that subtracting it from -inf gives no NaN.
LOWEST = tl.constexpr(-3.4028234e38)


def _interpreted_steps(*bounds: Any, num_stages: Any = None) -> range:
    """The interpreter's own conversion of a scalar to an index fails on NumPy 2.4."""
    plain = (getattr(bound, "value", bound) for bound in bounds)
    return range(*(bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in plain))


steps = _interpreted_steps if INTERPRETED.value else tl.range


@triton.jit
def narrowed(value: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """`value` rounded to nearest in the pointer's dtype. The interpreter would truncate to bfloat16."""
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(pointer.dtype.element_ty)
    return result


@triton.jit
def read(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def write(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, narrowed(value, pointer), mask=mask)


@triton.jit
def exp(value: tl.tensor) -> tl.tensor:
    return tl.exp2(value * LOG2_E)


@triton.jit
def sigmoid(value: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(value * -LOG2_E))


@triton.jit
def tanh(value: tl.tensor) -> tl.tensor:
    """A series near zero, where the exponential form cancels."""
    square = value * value
    series = 1.0 + square * (-1.0 / 3 + square * (2.0 / 15 + square * (-17.0 / 315 + square * (62.0 / 2835))))
    return tl.where(square < 0.09, value * series, 2.0 * sigmoid(2.0 * value) - 1.0)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a + c, b + d


@triton.jit
def row_sums(one: tl.tensor, other: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Both behind one barrier. The interpreter would run that reduction an element at a time."""
    if INTERPRETED:
        first, second = tl.sum(one, 1), tl.sum(other, 1)
    else:
        first, second = tl.reduce((one, other), 1, _add_pairs)
    return first[:, None], second[:, None]
