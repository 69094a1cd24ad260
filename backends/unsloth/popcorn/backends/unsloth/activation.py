"""Unsloth's gates, which it ships as the separate halves of its MLP's forward and backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn.kernels._adapting import library_call, private_copy, refuse_second_order
from unsloth.kernels.geglu import geglu_approx_backward_kernel, geglu_approx_forward_kernel
from unsloth.kernels.swiglu import swiglu_DWf_DW_dfg_kernel, swiglu_fg_kernel


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
        ctx.save_for_backward(a, b)
        ctx.library_backward = backward
        return forward(a.contiguous().view(1, 1, -1), b.contiguous().view(1, 1, -1)).view(a.shape).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        # The kernel writes the output over `dy`, and each input's gradient over the other input.
        _, db, da = ctx.library_backward(*(private_copy(tensor).view(1, -1) for tensor in (dy, *ctx.saved_tensors)))
        return da.view(dy.shape), db.view(dy.shape), None, None


@library_call
def swiglu(a: Tensor, b: Tensor) -> Any:
    return _Gate.apply(a, b, swiglu_fg_kernel, swiglu_DWf_DW_dfg_kernel)


@library_call
def geglu(a: Tensor, b: Tensor) -> Any:
    return _Gate.apply(a, b, geglu_approx_forward_kernel, geglu_approx_backward_kernel)
