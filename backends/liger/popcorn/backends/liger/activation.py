"""Liger's gates, softmax and sparsemax."""

from collections.abc import Callable
from typing import Any

import torch
from liger_kernel.ops.geglu import geglu_backward, geglu_forward
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.sparsemax import LigerSparsemaxFunction
from liger_kernel.ops.swiglu import swiglu_backward, swiglu_forward
from torch import Tensor

from popcorn.kernels._adapting import first_order, library_call, private_copy, refuse_second_order


class _Gate(torch.autograd.Function):
    """Liger's backward writes the gradients over `a` and `b`, so each backward gets copies."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
        ctx.save_for_backward(a, b)
        ctx.library_backward = backward
        return forward(a.contiguous(), b.contiguous())[2].detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        return *ctx.library_backward(*map(private_copy, ctx.saved_tensors), dy.contiguous()), None, None


@library_call
def swiglu(a: Tensor, b: Tensor) -> Any:
    return _Gate.apply(a, b, swiglu_forward, swiglu_backward)


@library_call
def geglu(a: Tensor, b: Tensor) -> Any:
    return _Gate.apply(a, b, geglu_forward, geglu_backward)


@library_call
def softmax(x: Tensor) -> Any:
    return first_order(LigerSoftmaxFunction.apply(x))


@library_call
def sparsemax(x: Tensor, dim: int) -> Any:
    return first_order(LigerSparsemaxFunction.apply(x, dim))
