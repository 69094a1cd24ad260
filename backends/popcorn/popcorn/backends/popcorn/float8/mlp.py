"""A gated MLP in float8. For each token it keeps a byte for each input, and two for each of the gate's columns."""

from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn.float8 import gate_kernels, tiles
from popcorn.backends.popcorn.float8.linear import for_each, weight_gradient
from popcorn.backends.popcorn.float8.operands import (
    columns,
    empty_columns,
    empty_rows,
    product,
    quantised,
    sum_over_tokens,
    token_scales,
    weight_columns,
    weight_rows,
)
from popcorn.kernels._adapting import needs_grad, refuse_second_order
from popcorn.kernels._float8 import E4M3, E5M2, Rows


def gated(a: Tensor, b: Tensor, gelu: bool, keep: bool) -> tuple[Rows, Any]:
    """The gate's result and, with `keep`, its inputs side by side."""
    count, width = a.shape
    hidden = empty_rows(a, count, width, E4M3)
    both = empty_rows(a, count, 2 * width, E4M3) if keep else (None, None)
    block, rows, warps, _, _ = tiles.gate(width)
    gate_kernels.forward.launch(-(-count // rows), warps, a, b, *hidden, *both, count, width, gelu, rows, block)
    return hidden, both


def gradient_scales(dy: Rows, down: Rows, both: Rows) -> Tensor:
    (count, width), scales = dy.values.shape, torch.empty_like(dy.scales)
    block, rows, warps, _, _ = tiles.gradient_scales(width)
    tensors = *dy, down.scales, both.scales, scales
    gate_kernels.gradient_scales.launch(-(-count // rows), warps, *tensors, count, width, rows, block)
    return scales


def through_gate(both: Rows, inputs: tuple[Any, ...], needed: tuple[bool, ...], gelu: bool) -> tuple[Any, Any, Any]:
    """Those that are `needed` of the gradients by rows, the gradients by columns, and the gate's result by columns."""
    count, width = len(both.values), both.values.shape[1] // 2
    results = (
        torch.empty_like(both.values, dtype=E5M2.dtype) if needed[0] else None,
        empty_columns(both.scales, 2 * width, E5M2) if needed[1] else None,
        empty_columns(both.scales, width, E4M3) if needed[2] else None,
    )
    span, (block, rows, warps, _, _) = -(-count // tiles.TOKEN_MULTIPLE) * tiles.TOKEN_MULTIPLE, tiles.GATE_BACKWARD
    programs = span // rows * -(-width // block)
    gate_kernels.backward.launch(programs, warps, *both, *inputs, *results, count, span, width, gelu, rows, block)
    return results


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, gelu: bool, keep: bool) -> Tensor:
        rows = quantised([x], E4M3)
        hidden, both = gated(product(rows, weight_rows(gate)), product(rows, weight_rows(up)), gelu, keep)
        kept = rows if any(ctx.needs_input_grad[1:3]) else (None, None)
        ctx.save_for_backward(gate, up, down, *kept, *both, hidden.scales)
        ctx.gelu = gelu
        return product(hidden, weight_rows(down), None, x.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        gate, up, down, x_values, x_scales, both_values, both_scales, hidden_scales = ctx.saved_tensors
        for_x, for_gate, for_up, for_down = ctx.needs_input_grad[:4]
        dy, both, for_first = quantised([upstream], E5M2), Rows(both_values, both_scales), for_gate or for_up
        dx = dfirst = ddown = None
        dhidden: Any = None
        scales: Any = None
        largest: Any = None
        if for_x or for_first:
            down_rows = weight_rows(down)
            scales, dhidden = gradient_scales(dy, down_rows, both), product(dy, weight_columns([down_rows]))
        if for_first:
            largest, one = token_scales(scales, x_scales)
        inputs = hidden_scales, dhidden, scales, x_scales, largest
        by_rows, by_columns, hidden = through_gate(both, inputs, (for_x, for_first, for_down), ctx.gelu)
        # A step's memory peaks here.
        del inputs, dhidden
        if for_down:
            ddown, hidden = weight_gradient(dy, hidden, hidden_scales), None
        if for_first:
            x_columns = Rows(columns(Rows(x_values, x_scales), E4M3), one)
            dfirst, by_columns = sum_over_tokens(Rows(by_columns, largest), x_columns), None
        if for_x:
            first = weight_columns([weight_rows(gate), weight_rows(up)])
            dx = product(Rows(by_rows, scales), first, None, upstream.shape)
        return dx, *for_each(dfirst, [len(gate)] * 2, (for_gate, for_up)), ddown, None, None


def float8_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, gate: str) -> Any:
    tensors = x, gate_weight, up_weight, down_weight
    return _Mlp.apply(*tensors, gate == "geglu", needs_grad(*tensors))
