"""Launches the short convolution."""

from typing import Any

import torch
from torch import Tensor

from popcorn import KERNELS
from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.state_space import tiles
from popcorn.backends.popcorn.state_space.convolution_kernels import convolve, convolve_backward
from popcorn.backends.popcorn.state_space.sequences import (
    UNIT,
    as_edges,
    count_sequences,
    count_tiles,
    readable,
    strides,
)
from popcorn.kernels._adapting import dense, needs_grad, refuse_second_order

# x, weight, bias, the initial state and the edges.
_Inputs = tuple[Any, ...]


def _unit(x: Tensor) -> int:
    return 1 if x.shape[2] % UNIT.value else UNIT.value


def _launch(kernel: Kernel, tile: Tile, inputs: _Inputs, silu: bool, *own: Any) -> None:
    """`own` are the kernel's other tensors, and their strides."""
    x, weight, _, _, edges = inputs
    (_, seq, channels), unit = x.shape, _unit(x)
    block, rows, warps, ahead, _ = tile
    kernel.launch(
        count_tiles(x, edges, rows) * -(-channels // block), warps, *inputs, *own, *strides(x, unit),
        count_sequences(x, edges), seq, channels // unit, unit, weight.shape[1], silu, block, rows, ahead,
    )  # fmt: skip


def _forward(inputs: _Inputs, silu: bool, output_final_state: bool) -> Any:
    x, weight, _, _, edges = inputs
    y = x.new_empty(x.shape)
    final = x.new_empty(count_sequences(x, edges), *weight.shape) if output_final_state else None
    _launch(convolve, tiles.CONVOLUTION_FORWARD, inputs, silu, y, final)
    return (y, final) if output_final_state else y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, silu: bool, output_final_state: bool, *inputs: Any) -> Any:
        ctx.save_for_backward(*inputs)
        ctx.silu = silu
        return _forward(inputs, silu, output_final_state)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        x, weight, bias, initial, edges = inputs = ctx.saved_tensors
        *_, weight_trains, bias_trains, _, _ = ctx.needs_input_grad
        (channels, width), unit, tile = weight.shape, _unit(x), tiles.CONVOLUTION_BACKWARD
        dy, dfinal = readable(dy, unit), None if dfinal is None else dense(dfinal)
        dx, dinitial = x.new_empty(x.shape), None if initial is None else initial.new_empty(initial.shape)
        partials = dweight = dbias = None
        if weight_trains or bias_trains:
            partials = x.new_empty(count_tiles(x, edges, tile.rows), width + 1, channels, dtype=torch.float32)
        _launch(convolve_backward, tile, inputs, ctx.silu, dy, dfinal, dx, dinitial, partials, *strides(dy, unit))
        if partials is not None:
            sums = partials.sum(0)
            dweight = torch.empty_like(weight).copy_(sums[:width].T) if weight_trains else None
            dbias = sums[width].to(bias.dtype) if bias_trains else None
        return None, None, dx, dweight, dbias, dinitial, None


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    if x.numel() == 0:
        others = activation, initial_state, output_final_state, cu_seqlens
        return KERNELS["causal_conv1d"].reference(x, weight, bias, *others)
    bias = None if bias is None else dense(bias)
    initial = None if initial_state is None else dense(initial_state)
    inputs = readable(x, _unit(x)), dense(weight), bias, initial, as_edges(cu_seqlens)
    if needs_grad(x, weight, bias, initial):
        return _Convolution.apply(activation is not None, output_final_state, *inputs)
    return _forward(inputs, activation is not None, output_final_state)
