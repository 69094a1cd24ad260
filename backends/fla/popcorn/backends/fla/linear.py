"""FLA's matrix products, and the MLPs built on them."""

from typing import Any

import torch
from torch import Tensor

from fla.modules import activations
from fla.ops.rwkv7.channel_mixing import Rwkv7ChannelMixing
from fla.ops.utils.matmul import addmm as fla_addmm
from fla.ops.utils.matmul import matmul as fla_matmul
from popcorn.backends.fla.compiling import Compiling
from popcorn.kernels._adapting import first_order, library_call, product_dtype


def _factor(value: float, like: Tensor) -> Tensor | None:
    """FLA's signature says float, but its kernel loads the factor through a pointer."""
    return None if value == 1 else like.new_full((), value, dtype=torch.float32)


@library_call
def matmul(a: Tensor, b: Tensor, activation: str) -> Any:
    dtype = product_dtype(a, a)
    return fla_matmul(a.to(dtype), b.to(dtype), activation)


@library_call
def addmm(x: Tensor, a: Tensor, b: Tensor, alpha: float, beta: float) -> Any:
    dtype = product_dtype(a, a)
    start = x if beta else torch.zeros_like(x)
    return fla_addmm(start, a.to(dtype), b.to(dtype), _factor(alpha, a), _factor(beta, a))


@library_call
def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return first_order(activations.swiglu_linear(x, y, weight.to(x.dtype), None if bias is None else bias.to(x.dtype)))


@library_call
def rwkv7_channel_mixing(x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor) -> Any:
    weights, in_place = (key_weight.to(x.dtype), value_weight.to(x.dtype)), False
    return Compiling.apply(Rwkv7ChannelMixing, x, x_prev, x_k, *weights, in_place), x[:, -1].clone()
