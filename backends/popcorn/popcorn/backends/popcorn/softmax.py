"""Softmax over the last axis. A WIDE row is read twice, the second time mostly from the L2 cache."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.language import LOWEST, exp, read, steps, write
from popcorn.backends.popcorn.launch import MOST_PLANS, Kernel, Plan
from popcorn.backends.popcorn.rows import as_rows, fresh_like
from popcorn.kernels._adapting import refuse_second_order


@triton.jit
def _scores(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(mask, read(pointer, mask), float("-inf"))


@Kernel
def forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_stride: int,
    width: int,
    rows: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    x_at = x_ptr + row * x_stride + column
    y_at = y_ptr + row * width + column
    if WIDE:
        peaks = tl.full((ROWS, BLOCK), LOWEST, tl.float32)
        sums = tl.zeros((ROWS, BLOCK), tl.float32)
        for at in steps(0, width, BLOCK):
            part = _scores(x_at + at, column < width - at)
            higher = tl.maximum(peaks, part)
            sums = sums * exp(peaks - higher) + exp(part - higher)
            peaks = higher
        peak = tl.max(peaks, 1)[:, None]
        scale = 1.0 / tl.sum(sums * exp(peaks - peak), 1)[:, None]
        for at in steps(0, width, BLOCK):
            write(y_at + at, exp(read(x_at + at, column < width - at) - peak) * scale, column < width - at)
    else:
        mask = (row < rows) & (column < width)
        x = _scores(x_at, mask)
        weights = exp(x - tl.max(x, 1)[:, None])
        write(y_at, weights * (1.0 / tl.sum(weights, 1)[:, None]), mask)


@Kernel
def backward(
    y_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dy_stride: int,
    width: int,
    rows: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    y_at = y_ptr + row * width + column
    dy_at = dy_ptr + row * dy_stride + column
    dx_at = dx_ptr + row * width + column
    if WIDE:
        products = tl.zeros((ROWS, BLOCK), tl.float32)
        for at in steps(0, width, BLOCK):
            products += read(y_at + at, column < width - at) * read(dy_at + at, column < width - at)
        expected = tl.sum(products, 1)[:, None]
        for at in steps(0, width, BLOCK):
            inside = column < width - at
            write(dx_at + at, read(y_at + at, inside) * (read(dy_at + at, inside) - expected), inside)
    else:
        mask = (row < rows) & (column < width)
        y = read(y_at, mask)
        dy = read(dy_at, mask)
        write(dx_at, y * (dy - tl.sum(y * dy, 1)[:, None]), mask)


@functools.lru_cache(MOST_PLANS)
def plan_for(count: int, width: int, stride: int, is_backward: bool, device: int) -> Plan:
    kernel, table = (backward, configs.SOFTMAX_BACKWARD) if is_backward else (forward, configs.SOFTMAX)
    rows, tile = count // (width or 1), configs.tile_for(table, width)
    warps = configs.warps_that_fit(tile.warps, device)
    return kernel.plan(-(-rows // tile.rows), warps, stride, width, rows, tile.rows, tile.block, width > tile.block)


def _forward(x: Tensor) -> Tensor:
    y, width = fresh_like(x), x.shape[-1]
    x, stride = as_rows(x, width)
    forward.run(plan_for(x.numel(), width, stride, False, x.get_device()), x, y)
    return y


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = _forward(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        refuse_second_order()
        y = ctx.saved_tensors[0].contiguous()
        dx, width = torch.empty_like(y), y.shape[-1]
        dy, stride = as_rows(dy, width)
        backward.run(plan_for(y.numel(), width, stride, True, y.get_device()), y, dy, dx)
        return dx


def softmax(x: Tensor) -> Any:
    return _Softmax.apply(x) if x.requires_grad and torch.is_grad_enabled() else _forward(x)
