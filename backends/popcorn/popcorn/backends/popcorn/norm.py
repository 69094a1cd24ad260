"""Launchers and autograd for the norms."""

import functools
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, norm_kernels
from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.rows import as_rows, fresh_like
from popcorn.kernels._adapting import refuse_second_order

RMS = norm_kernels.RMS.value
CENTRED = norm_kernels.CENTRED.value
ADDED = norm_kernels.ADDED.value
GATED = {"swish": norm_kernels.SWISH_GATED.value, "sigmoid": norm_kernels.SIGMOID_GATED.value}

_launch_forward = norm_kernels.forward.launch
_grad_enabled = torch.is_grad_enabled


@functools.cache
def forward_tile(width: int) -> Tile:
    return configs.tile_for(configs.NORM_FORWARD, width)


@functools.cache
def backward_tile(width: int, fused: bool, element_size: int, device: int) -> tuple[Tile, int]:
    """The tile, with no more stages than shared memory holds, and how many programs fill the GPU."""
    tile = configs.tile_for(configs.FUSED_NORM_BACKWARD if fused else configs.NORM_BACKWARD, width)
    multiprocessors, shared = configs.capacity(device)
    stage_bytes = tile.block * tile.rows * element_size * (3 if fused else 2) * tile.per_sm
    stages = max(1, min(tile.stages, 1 + int(0.85 * shared) // stage_bytes))
    return tile._replace(stages=stages), multiprocessors * tile.per_sm


def _forward(
    x: Tensor,
    other: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    offset: float,
    mode: int,
    keep: bool,
) -> tuple[Tensor, Any, Any]:
    """The result, the sum under ADDED, and with `keep` the rows' statistics."""
    width = weight.numel()
    rows = x.numel() // (width or 1)
    x_stride = other_stride = width
    total = stats = None
    if mode == ADDED and other is not None:
        total = fresh_like(x, torch.promote_types(x.dtype, other.dtype))
        y = torch.empty_like(total)
    elif x.is_contiguous():
        y = torch.empty_like(x)
    else:
        y = fresh_like(x)
    if not x.is_contiguous():
        x, x_stride = as_rows(x, width)
    if other is not None:
        other, other_stride = as_rows(other, width)
    if keep:
        stats = x.new_empty(2 * rows if mode == CENTRED else rows, dtype=torch.float32)
    block, tile_rows, warps, _, _ = forward_tile(width)
    _launch_forward(
        -(-rows // tile_rows), warps,
        x, other, weight.contiguous(), None if bias is None else bias.contiguous(), y, total, stats,
        x_stride, other_stride, width, rows, float(eps), offset, mode, tile_rows, block, width > block,
    )  # fmt: skip
    return y, total, stats


def _backward(
    dy: Tensor, other: Tensor | None, saved: tuple[Any, ...], offset: float, mode: int, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """`needed` and the result are for the input, the gate, the weight and the bias."""
    x, weight, bias, stats = saved
    dx = fresh_like(x) if needed[0] else None
    dgate = fresh_like(other) if needed[1] and other is not None else None
    dweight = fresh_like(weight) if needed[2] else None
    dbias = fresh_like(bias) if needed[3] else None
    width = weight.numel()
    rows = x.numel() // (width or 1)
    element_size = max(x.element_size(), 0 if other is None else other.element_size())
    tile, programs = backward_tile(width, other is not None, element_size, x.get_device())
    blocks = -(-width // tile.block)
    groups = min(-(-rows // tile.rows), -(-programs // (blocks or 1)))
    (x, x_stride), (dy, dy_stride) = as_rows(x, width), as_rows(dy, width)
    other, other_stride = (None, width) if other is None else as_rows(other, width)
    weight, bias = weight.contiguous(), None if bias is None or dgate is None else bias.contiguous()
    sizes = (x_stride, other_stride, dy_stride, width, rows)

    sums = partial = None
    if blocks > 1:
        sums = stats.new_empty(2 * rows)
        norm_kernels.wide_row_sums.launch(
            rows, tile.warps, x, other, weight, dy, stats, sums, *sizes, offset, mode, tile.block
        )
    if needed[2] or needed[3]:
        partial = stats.new_empty((1 + needed[3]) * groups * width)
    norm_kernels.backward.launch(
        groups * blocks, tile.warps, x, other, weight, bias, dy, stats, sums, dx, dgate, partial,
        *sizes, groups, offset, mode, needed[2], needed[3], tile.rows, tile.block, tile.stages,
    )  # fmt: skip
    if partial is not None:
        block, tile_rows, warps, _, _ = configs.PARTIAL_SUMS
        norm_kernels.sum_partials.launch(
            -(-width // block), warps, partial, dweight, dbias, width, groups, tile_rows, block
        )
    return dx, dgate, dweight, dbias


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, mode: int
    ) -> Tensor:
        y, _, stats = _forward(x, gate, weight, bias, eps, 0.0, mode, True)
        ctx.save_for_backward(x, weight, bias, stats, gate)
        ctx.mode = mode
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        saved = ctx.saved_tensors
        return *_backward(dy, saved[4], saved[:4], 0.0, ctx.mode, ctx.needs_input_grad[:4]), None, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        y, total, stats = _forward(x, residual, weight, None, eps, offset, ADDED, True)
        ctx.save_for_backward(total, weight, None, stats)
        ctx.set_materialize_grads(False)
        ctx.offset = offset
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        for_x, for_residual, for_weight = ctx.needs_input_grad[:3]
        dweight = None
        if dy is not None:
            needed = (for_x or for_residual, False, for_weight, False)
            dtotal, _, dweight, _ = _backward(dy, dtotal, ctx.saved_tensors, ctx.offset, ADDED, needed)
        return dtotal if for_x else None, dtotal if for_residual else None, dweight, None, None


def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    if _grad_enabled() and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)):
        return _Norm.apply(x, None, weight, bias, eps, RMS)
    return _forward(x, None, weight, bias, eps, 0.0, RMS, False)[0]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    if _grad_enabled() and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)):
        return _Norm.apply(x, None, weight, bias, eps, CENTRED)
    return _forward(x, None, weight, bias, eps, 0.0, CENTRED, False)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    if _grad_enabled() and (x.requires_grad or residual.requires_grad or weight.requires_grad):
        return _AddNorm.apply(x, residual, weight, eps, float(offset))
    return _forward(x, residual, weight, None, eps, float(offset), ADDED, False)[:2]


def rms_norm_gated(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Any:
    if _grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (x, g, weight, bias)):
        return _Norm.apply(x, g, weight, bias, eps, GATED[activation])
    return _forward(x, g, weight, bias, eps, 0.0, GATED[activation], False)[0]
