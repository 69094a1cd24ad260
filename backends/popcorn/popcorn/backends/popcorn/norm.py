"""Launchers and autograd for the norms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, norm_kernels
from popcorn.backends.popcorn.launch import MOST_PLANS, Plan
from popcorn.backends.popcorn.rows import as_rows, fresh_like
from popcorn.kernels._adapting import refuse_second_order

RMS = norm_kernels.RMS.value
CENTRED = norm_kernels.CENTRED.value
ADDED = norm_kernels.ADDED.value
GATED = {"swish": norm_kernels.SWISH_GATED.value, "sigmoid": norm_kernels.SIGMOID_GATED.value}

_run_forward = norm_kernels.forward.run
_grad_enabled = torch.is_grad_enabled


@functools.lru_cache(MOST_PLANS)
def forward_plan(
    count: int, width: int, x_stride: int, other_stride: int, eps: float, offset: float, mode: int, device: int
) -> Plan:
    rows = count // (width or 1)
    tile = configs.tile_for(configs.NORM_FORWARD if mode in (RMS, CENTRED) else configs.FUSED_NORM_FORWARD, width)
    scalars = (x_stride, other_stride, rows, float(eps), offset, width, mode, tile.rows, tile.block)
    return norm_kernels.forward.plan(-(-rows // tile.rows), configs.warps_that_fit(tile.warps, device), *scalars)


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
    count, width = x.numel(), weight.numel()
    total = stats = None
    if mode == ADDED and other is not None:
        total = fresh_like(x, None if x.dtype is other.dtype else torch.promote_types(x.dtype, other.dtype))
    y = fresh_like(x if total is None else total)
    x, x_stride = as_rows(x, width)
    other, other_stride = (None, width) if other is None else as_rows(other, width)
    if keep:
        stats = x.new_empty(count // (width or 1) * (2 if mode == CENTRED else 1), dtype=torch.float32)
    plan = forward_plan(count, width, x_stride, other_stride, eps, offset, mode, x.get_device())
    _run_forward(plan, x, other, weight.contiguous(), None if bias is None else bias.contiguous(), y, total, stats)
    return y, total, stats


def _plain_norm(mode: int) -> Callable[..., Any]:
    """Decoding is bound by this function's own time, so its usual case takes no detour."""

    def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
        if _grad_enabled() and (x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)):
            return _Norm.apply(x, None, weight, bias, eps, mode)
        if not (x.is_contiguous() and weight.is_contiguous() and (bias is None or bias.is_contiguous())):
            return _forward(x, None, weight, bias, eps, 0.0, mode, False)[0]
        y, width = torch.empty_like(x), weight.numel()
        plan = forward_plan(x.numel(), width, width, width, eps, 0.0, mode, x.get_device())
        _run_forward(plan, x, None, weight, bias, y, None, None)
        return y

    return norm


class _BackwardPlans(NamedTuple):
    """`row_sums` is there only for rows wider than a block."""

    rows: int
    groups: int
    row_sums: Plan | None
    main: Plan
    partial_sums: Plan


@functools.lru_cache(MOST_PLANS)
def backward_plans(
    count: int,
    width: int,
    strides: tuple[int, ...],
    offset: float,
    mode: int,
    needed: tuple[bool, ...],
    row_bytes: int,
    bias_bytes: int,
    device: int,
) -> _BackwardPlans:
    """Each stage of the pipeline holds, for every column, `row_bytes` of each row and `bias_bytes` besides."""
    rows, fused = count // (width or 1), mode not in (RMS, CENTRED)
    tile = configs.tile_for(configs.FUSED_NORM_BACKWARD if fused else configs.NORM_BACKWARD, width)
    multiprocessors, shared = configs.capacity(device)
    stage_bytes = tile.block * (tile.rows * row_bytes + bias_bytes) * tile.per_sm
    # The rest is left for reductions and changes of layout.
    stages = max(1, min(tile.stages, 1 + int(0.86 * shared) // stage_bytes))
    blocks = -(-width // tile.block)
    groups = min(-(-rows // tile.rows), -(-multiprocessors * tile.per_sm // (blocks or 1)))
    row_sums = norm_kernels.wide_row_sums.plan(rows, tile.warps, *strides, rows, offset, width, mode, tile.block)
    constants = (width, mode, *needed[2:], tile.rows, tile.block, stages)
    main = norm_kernels.backward.plan(groups * blocks, tile.warps, *strides, rows, groups, offset, *constants)
    block, tile_rows, warps, _, _ = configs.PARTIAL_SUMS
    partial_sums = norm_kernels.sum_partials.plan(-(-width // block), warps, width, groups, tile_rows, block)
    return _BackwardPlans(rows, groups, row_sums if blocks > 1 else None, main, partial_sums)


def _backward(
    dy: Tensor, other: Tensor | None, saved: tuple[Any, ...], offset: float, mode: int, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """`needed` and the result are for the input, the gate, the weight and the bias."""
    x, weight, bias, stats = saved
    dx = fresh_like(x) if needed[0] else None
    dgate = fresh_like(other) if needed[1] and other is not None else None
    width = weight.numel()
    (x, x_stride), (dy, dy_stride) = as_rows(x, width), as_rows(dy, width)
    other, other_stride = (None, width) if other is None else as_rows(other, width)
    weight, shift = weight.contiguous(), None if bias is None or dgate is None else bias.contiguous()
    strides = (x_stride, other_stride, dy_stride)
    row_bytes = x.itemsize + dy.itemsize + (0 if other is None else other.itemsize)
    bias_bytes = 0 if shift is None else shift.itemsize
    plans = backward_plans(x.numel(), width, strides, offset, mode, needed, row_bytes, bias_bytes, x.get_device())

    sums = partial = dweight = dbias = None
    if plans.row_sums:
        sums = stats.new_empty(2 * plans.rows)
        norm_kernels.wide_row_sums.run(plans.row_sums, x, other, weight, dy, stats, sums)
    if needed[2] or needed[3]:
        partial = stats.new_empty((1 + needed[3]) * plans.groups * width)
    norm_kernels.backward.run(plans.main, x, other, weight, shift, dy, stats, sums, dx, dgate, partial)
    if partial is not None:
        dweight = torch.empty_like(weight) if needed[2] else None
        dbias = fresh_like(bias) if needed[3] else None
        norm_kernels.sum_partials.run(plans.partial_sums, partial, dweight, dbias)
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


rms_norm = _plain_norm(RMS)
layer_norm = _plain_norm(CENTRED)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    if _grad_enabled() and (x.requires_grad or residual.requires_grad or weight.requires_grad):
        return _AddNorm.apply(x, residual, weight, eps, float(offset))
    return _forward(x, residual, weight, None, eps, float(offset), ADDED, False)[:2]


def rms_norm_gated(x: Tensor, g: Tensor, weight: Tensor, bias: Tensor | None, activation: str, eps: float) -> Any:
    if _grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (x, g, weight, bias)):
        return _Norm.apply(x, g, weight, bias, eps, GATED[activation])
    return _forward(x, g, weight, bias, eps, 0.0, GATED[activation], False)[0]
