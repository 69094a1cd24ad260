"""Makes the operands of a linear layer's three products, and multiplies them.

A scaled product reads both operands along the axis that it sums over, and takes no scale that varies along it. So the
backward needs transposed copies, each on one scale.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.float8 import operand_kernels, tiles
from popcorn.backends.popcorn.rows import as_rows
from popcorn.kernels._float8 import E4M3, Format, Rows
from popcorn.kernels._float8_copies import attached
from popcorn.kernels._float8_weights import Copy, kept
from popcorn.torch_private import scaled_product

# Fast accumulation is up to a quarter faster. On Hopper it errs by 0.4% at this length, a tenth of float8's rounding.
LONGEST_FAST_SUM = 2**15
# The values at the start of a weight's row that show a change which nothing else has.
_COMPARED = 16


def empty_rows(like: Tensor, count: int, width: int, format: Format) -> Rows:
    return Rows(like.new_empty((count, width), dtype=format.dtype), like.new_empty((count, 1), dtype=torch.float32))


def _three(items: Sequence[Any], absent: Any = None) -> tuple[Any, ...]:
    return *items, *[absent] * (3 - len(items))


def quantised(tensors: Sequence[Tensor], format: Format) -> Rows:
    """One tensor, or three side by side."""
    if len(tensors) == 1 and (ready := attached(tensors[0], format)):
        return ready
    widths = [tensor.shape[-1] for tensor in tensors]
    sources, strides = zip(*map(as_rows, tensors, widths), strict=True)
    count, (block, rows, warps, _, _) = tensors[0].numel() // widths[0], tiles.whole_rows(max(widths))
    result = empty_rows(tensors[0], count, sum(widths), format)
    scalars = *_three(strides, 0), count, *_three(widths, 0), rows, block
    operand_kernels.quantise.launch(-(-count // rows), warps, *_three(sources), *result, *scalars)
    return result


def _up_to_date(weight: Tensor, earlier: Copy | None) -> Copy:
    (count, width), (block, rows, warps, _, _) = weight.shape, tiles.whole_rows(weight.shape[1])
    copy = earlier or Copy(empty_rows(weight, count, width, E4M3), weight.new_empty((count, _COMPARED)))
    source, stride = as_rows(weight, width)
    scalars = stride, count, int(earlier is None), width, _COMPARED, rows, block
    operand_kernels.quantise_changed.launch(-(-count // rows), warps, source, *copy.rows, copy.starts, *scalars)
    return copy


def weight_rows(weight: Tensor) -> Rows:
    return kept(weight, _up_to_date) or _up_to_date(weight, None).rows


def _multiply(left: Rows, right: Rows, bias: Tensor | None, shape: Sequence[int], fast: bool) -> Tensor:
    (count, depth), width = left.values.shape, len(right.values)
    result = left.scales.new_empty(shape or (count, width), dtype=torch.bfloat16)
    if not (count and depth):
        return result.zero_()
    scales = left.scales, right.scales.view(1, -1)
    scaled_product(left.values, right.values.T, scales, bias, fast, result.view(count, width))
    return result


def product(left: Rows, right: Rows, bias: Tensor | None = None, shape: Sequence[int] = ()) -> Tensor:
    """`left @ right.T` in bfloat16. A result of another `shape` is no view, so that a caller may write to it."""
    return _multiply(left, right, bias, shape, left.values.shape[1] <= LONGEST_FAST_SUM)


def sum_over_tokens(left: Rows, right: Rows) -> Tensor:
    """The same, never with fast accumulation: it gains little here, and the terms may all have one sign."""
    return _multiply(left, right, None, (), False)


def _transpose(rows: Rows, others: Tensor | None, largest: Tensor | None, out: Tensor, first: int, span: int) -> None:
    (count, width), (block, height, warps, _, _) = rows.values.shape, tiles.TRANSPOSE
    tensors = rows.values, None if largest is None else rows.scales, others, largest, out
    programs = -(-span // height) * -(-width // block)
    operand_kernels.transpose.launch(programs, warps, *tensors, count, width, first, span, out.shape[1], height, block)


def _largest(scales: Sequence[Tensor], others: Tensor | None, copies: int, one: Tensor | None = None) -> Tensor:
    (first, *rest), (block, _, warps, _, _) = _three(scales), tiles.LARGEST_SCALE
    largest, warps = scales[0].new_empty((copies, 1)), configs.warps_that_fit(warps, first.get_device())
    counts = *_three([len(each) for each in scales], 0), copies
    operand_kernels.largest_scale.launch(1, warps, first, others, *rest, largest, one, *counts, block)
    return largest


def weight_columns(weights: Sequence[Rows]) -> Rows:
    """The transpose of these weights, one above the other."""
    heights, width = [len(each.values) for each in weights], weights[0].values.shape[1]
    largest = _largest([each.scales for each in weights], None, width)
    values = weights[0].values.new_empty((width, sum(heights)))
    for place, weight in enumerate(weights):
        _transpose(weight, None, largest, values, sum(heights[:place]), heights[place])
    return Rows(values, largest)


def empty_columns(like: Tensor, width: int, format: Format) -> Tensor:
    """For the transpose of a matrix with as many rows as `like`."""
    span = -(-len(like) // tiles.TOKEN_MULTIPLE) * tiles.TOKEN_MULTIPLE
    return like.new_empty((width, span), dtype=format.dtype)


def token_scales(dy_scales: Tensor, x_scales: Tensor) -> tuple[Tensor, Tensor]:
    """The one scale of each operand of a weight's gradient."""
    one = x_scales.new_empty((1, 1))
    return _largest([dy_scales], x_scales, 1, one), one


def columns(rows: Rows, format: Format, others: Tensor | None = None, largest: Tensor | None = None) -> Tensor:
    """A plain transpose, or with the scales of its partner in a product one whose values are on the `largest` scale."""
    out = empty_columns(rows.scales, rows.values.shape[1], format)
    _transpose(rows, others, largest, out, 0, out.shape[1])
    return out
