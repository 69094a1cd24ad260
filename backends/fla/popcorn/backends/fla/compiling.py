"""Runs those of FLA's autograd functions that are built on `torch.compile`."""

from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from popcorn.kernels._adapting import refuse_second_order

# Each dtype, and each size that may be 1, compiles apart. Past torch's limit of 8, FLA would run eagerly or raise.
_VARIANTS = 64


def room_to_recompile() -> Any:
    return torch._dynamo.config.patch(recompile_limit=max(_VARIANTS, torch._dynamo.config.recompile_limit))


class Compiling(torch.autograd.Function):
    """`Compiling.apply(function, *arguments)` is `function.apply(*arguments)` with room for every variant."""

    @staticmethod
    def forward(ctx: Any, function: Any, *arguments: Any) -> Any:
        ctx.library_backward = function.backward
        with room_to_recompile():
            return function.forward(ctx, *arguments)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        with room_to_recompile():
            gradients = ctx.library_backward(ctx, upstream.contiguous())
        return None, *(gradients if isinstance(gradients, tuple) else (gradients,))
