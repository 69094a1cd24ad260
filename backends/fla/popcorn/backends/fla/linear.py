"""FLA's matrix products, and the MLPs built on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.modules import activations
from fla.ops.rwkv7.channel_mixing import Rwkv7ChannelMixing
from fla.ops.utils.matmul import addmm as fla_addmm
from fla.ops.utils.matmul import matmul as fla_matmul
from popcorn.backends.fla.compiling import Compiling
from popcorn.kernels._adapting import first_order, library_call, product_dtype, refuse_second_order

# Each activation's derivative, from its result.
_SLOPES: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky_relu": lambda y: torch.where(y > 0, 1.0, 0.01),
    "relu": lambda y: y > 0,
    "sigmoid": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
}


def _factor(value: float, like: Tensor) -> Tensor | None:
    """FLA's signature says float, but its kernel loads the factor through a pointer."""
    return None if value == 1 else like.new_full((), value, dtype=torch.float32)


def _factor_gradients(wanted: tuple[bool, ...], a: Tensor, b: Tensor, upstream: Tensor) -> list[Tensor | None]:
    """FLA's product has no backward, but each gradient is another product."""
    refuse_second_order()
    pairs = zip(wanted, [(upstream, b.T), (a.T, upstream)], strict=True)
    return [fla_matmul(*factors) if needed else None for needed, factors in pairs]


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, activation: str) -> Any:
        # FLA returns a view, which autograd would forbid the caller to change in place.
        y, ctx.activation = fla_matmul(a, b, activation).detach(), activation
        ctx.save_for_backward(a, b, y if activation else None)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b, y = ctx.saved_tensors
        if y is not None:
            upstream = (upstream * _SLOPES[ctx.activation](y.float())).to(y.dtype)
        return *_factor_gradients(ctx.needs_input_grad[:2], a, b, upstream), None


class _Addmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Any:
        ctx.save_for_backward(a, b)
        ctx.alpha, ctx.beta = alpha, beta
        return fla_addmm(x if beta else torch.zeros_like(x), a, b, _factor(alpha, a), _factor(beta, a)).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        of_product = upstream if ctx.alpha == 1 else upstream * ctx.alpha
        of_x = upstream * ctx.beta if ctx.needs_input_grad[0] else None
        return of_x, *_factor_gradients(ctx.needs_input_grad[1:3], a, b, of_product), None, None


@library_call
def matmul(a: Tensor, b: Tensor, activation: str) -> Any:
    dtype = product_dtype(a, a)
    return _Matmul.apply(a.to(dtype), b.to(dtype), activation)


@library_call
def addmm(x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Any:
    dtype = product_dtype(a, a)
    return _Addmm.apply(x, a.to(dtype), b.to(dtype), alpha, beta)


@library_call
def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return first_order(activations.swiglu_linear(x, y, weight.to(x.dtype), None if bias is None else bias.to(x.dtype)))


@library_call
def rwkv7_channel_mixing(x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor) -> Any:
    weights, in_place = (key_weight.to(x.dtype), value_weight.to(x.dtype)), False
    return Compiling.apply(Rwkv7ChannelMixing, x, x_prev, x_k, *weights, in_place), x[:, -1].clone()
