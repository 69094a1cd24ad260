"""QuACK's norms."""

from typing import Any

import torch
from torch import Tensor

from popcorn.backends.quack.gradients import guarded
from popcorn.kernels._adapting import dense, library_call, needs_grad, refuse_second_order
from quack.rmsnorm import layernorm_bwd, layernorm_fwd, rmsnorm


@library_call
def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    return guarded(rmsnorm(dense(x), dense(weight), None if bias is None else dense(bias), eps=float(eps)))


@library_call
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float) -> Any:
    if needs_grad(residual) and not needs_grad(x, weight):
        # QuACK keeps its statistics only if x or the weight needs a gradient.
        x, residual = residual, x
    dtype = torch.promote_types(x.dtype, residual.dtype)
    y, total = rmsnorm(
        dense(x.to(dtype)),
        dense(weight),
        residual=dense(residual.to(dtype)),
        eps=float(eps),
        prenorm=True,
        weight_offset=float(offset),
    )
    return guarded(y), guarded(total)


class _LayerNorm(torch.autograd.Function):
    """QuACK has both kernels but no autograd function, and takes only float32 parameters."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
        weight, bias = dense(weight.float()), None if bias is None else dense(bias.float())
        y, rstd, mean = layernorm_fwd(x, weight, bias, eps, return_rstd=True, return_mean=True)
        ctx.save_for_backward(x, weight, rstd, mean)
        ctx.has_bias = bias is not None
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        x, weight, rstd, mean = ctx.saved_tensors
        return *layernorm_bwd(x, weight, dense(dy), rstd, mean, has_bias=ctx.has_bias), None


@library_call
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Any:
    return _LayerNorm.apply(dense(x).view(-1, x.shape[-1]), weight, bias, float(eps)).view(x.shape)
