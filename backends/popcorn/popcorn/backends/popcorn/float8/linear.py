"""One to three linear layers on one input. Only its float8 copy is kept for the backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn.float8.operands import (
    columns,
    product,
    quantised,
    sum_over_tokens,
    token_scales,
    weight_columns,
    weight_rows,
)
from popcorn.kernels._adapting import dense, refuse_second_order
from popcorn.kernels._float8 import E4M3, E5M2, Rows


def weight_gradient(dy: Rows, x_columns: Tensor, x_scales: Tensor) -> Tensor:
    largest, one = token_scales(dy.scales, x_scales)
    return sum_over_tokens(Rows(columns(dy, E5M2, x_scales, largest), largest), Rows(x_columns, one))


def for_each(gradient: Tensor | None, heights: Sequence[int], needed: Sequence[bool]) -> list[Tensor | None]:
    parts = [None] * len(needed) if gradient is None else gradient.split(list(heights))
    return [part if wanted else None for part, wanted in zip(parts, needed, strict=True)]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, *weights: Tensor) -> tuple[Tensor, ...]:
        rows = quantised([x], E4M3)
        # Not the weights' copies: between the passes, a sharded weight takes no room.
        ctx.save_for_backward(*(rows if any(ctx.needs_input_grad[2:]) else (None, None)), *weights)
        ctx.shape, shift = x.shape, None if bias is None else dense(bias.bfloat16())
        return tuple(product(rows, weight_rows(each), shift, (*x.shape[:-1], len(each))) for each in weights)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (values, scales, *weights), (for_x, for_bias, *for_weights) = ctx.saved_tensors, ctx.needs_input_grad
        dy, dx, dbias, dweight = quantised(upstream, E5M2), None, None, None
        if for_bias:
            dbias = upstream[0].reshape(dy.values.shape).sum(0, dtype=torch.float32)
        if any(for_weights):
            dweight = weight_gradient(dy, columns(Rows(values, scales), E4M3), scales)
        if for_x:
            dx = product(dy, weight_columns([weight_rows(each) for each in weights]), None, ctx.shape)
        return dx, dbias, *for_each(dweight, [len(each) for each in weights], for_weights)


def float8_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return _Linear.apply(x, bias, weight)[0]


def float8_qkv(x: Tensor, q_weight: Tensor, k_weight: Tensor, v_weight: Tensor) -> Any:
    return _Linear.apply(x, None, q_weight, k_weight, v_weight)
