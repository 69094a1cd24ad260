"""The norm between two layers in float8. Its result and its gradient carry the copies that those would make."""

from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs
from popcorn.backends.popcorn.float8 import norm_kernels
from popcorn.backends.popcorn.float8.operands import empty_rows
from popcorn.backends.popcorn.norm_kernels import sum_partials
from popcorn.backends.popcorn.rows import fresh_like
from popcorn.kernels._adapting import refuse_second_order
from popcorn.kernels._float8 import E4M3, E5M2, Rows
from popcorn.kernels._float8_copies import attach


def _backward(
    total: Tensor,
    weight: Tensor,
    rstd: Tensor,
    dy: Tensor,
    dtotal: Tensor | None,
    offset: float,
    needed: tuple[bool, bool],
) -> tuple[Tensor, Tensor | None]:
    """`needed` is for the float8 copy and for the weight's gradient."""
    count, width = len(rstd), len(weight)
    block, rows, warps, stages, per_sm = configs.tile_for(configs.FUSED_NORM_BACKWARD, width)
    groups = min(-(-count // rows), configs.capacity(total.get_device())[0] * per_sm)
    dx, partial = fresh_like(total), rstd.new_empty(groups * width) if needed[1] else None
    copy = empty_rows(total, count, width, E5M2) if needed[0] else None
    upstream = dy.contiguous(), None if dtotal is None else dtotal.contiguous()
    tensors = total.contiguous(), weight.contiguous(), rstd, *upstream, dx, *(copy or (None, None)), partial
    norm_kernels.backward.launch(groups, warps, *tensors, count, groups, offset, width, rows, block, stages)
    if copy:
        attach(dx, copy)
    if partial is None:
        return dx, None
    dweight, (block, rows, warps, _, _) = fresh_like(weight), configs.PARTIAL_SUMS
    sum_partials.launch(-(-width // block), warps, partial, dweight, None, width, groups, rows, block)
    return dx, dweight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float, copy: Rows
    ) -> Any:
        count, width = copy.values.shape
        total = None if residual is None else fresh_like(x, torch.promote_types(x.dtype, residual.dtype))
        y, rstd = fresh_like(x if total is None else total), copy.scales.new_empty(count)
        block, rows, warps, _, _ = configs.tile_for(configs.FUSED_NORM_FORWARD, width)
        inputs = x.contiguous(), None if residual is None else residual.contiguous(), weight.contiguous()
        scalars = count, eps, offset, width, rows, block
        norm_kernels.forward.launch(-(-count // rows), warps, *inputs, y, total, rstd, *copy, *scalars)
        ctx.save_for_backward(x if total is None else total, weight, rstd)
        ctx.set_materialize_grads(False)
        # Only then does the gradient reach a branch as it is, neither cast nor added to another.
        ctx.offset, ctx.hands_on = offset, total is not None and total.dtype is x.dtype
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (for_x, for_residual, for_weight), dweight = ctx.needs_input_grad[:3], None
        if dy is not None:
            total, weight, rstd = ctx.saved_tensors
            dtotal, dweight = _backward(
                total, weight, rstd, dy, dtotal, ctx.offset, (for_x and ctx.hands_on, for_weight)
            )
        return dtotal if for_x else None, dtotal if for_residual else None, dweight, None, None, None


def float8_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float) -> Any:
    copy = empty_rows(x, x.shape[:-1].numel(), len(weight), E4M3)
    y, total = _Norm.apply(x, residual, weight, float(eps), float(offset), copy)
    attach(y, copy)
    return y, total
