"""FLA's activations. Those that it compiles get one rank and layout, since each would compile again."""

from typing import Any

import torch
from torch import Tensor

from fla.modules.activations import ops
from fla.ops.utils.softmax import softmax_bwd, softmax_fwd
from popcorn.backends.fla.compiling import Compiling
from popcorn.kernels._adapting import first_order, library_call, needs_grad, refuse_second_order


class _Softmax(torch.autograd.Function):
    """FLA's backward computes in the dtype of the probabilities, so they are kept in its default, float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        probabilities = softmax_fwd(x).detach()
        ctx.save_for_backward(probabilities)
        return probabilities.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_second_order()
        return softmax_bwd(*ctx.saved_tensors, upstream, upstream.dtype)


@library_call
def softmax(x: Tensor) -> Any:
    return _Softmax.apply(x) if needs_grad(x) else softmax_fwd(x, x.dtype)


@library_call
def sigmoid(x: Tensor) -> Any:
    return first_order(ops.sigmoid(x))


@library_call
def log_sigmoid(x: Tensor, temperature: float) -> Any:
    return first_order(ops.logsigmoid(x, float(temperature)))


@library_call
def swish(x: Tensor) -> Any:
    return first_order(ops.swish(x))


@library_call
def swiglu(a: Tensor, b: Tensor) -> Any:
    return first_order(ops.swiglu(a, b))


@library_call
def sqrelu(x: Tensor) -> Any:
    return Compiling.apply(ops.SquaredReLUFunction, x.contiguous().view(-1)).view(x.shape)


@library_call
def gelu(x: Tensor, approximate: str) -> Any:
    return Compiling.apply(ops.FastGeLUFunction, x.contiguous().view(-1)).view(x.shape)


@library_call
def bias_gelu(x: Tensor, bias: Tensor) -> Any:
    return Compiling.apply(ops.GeLUFunction, x.contiguous().view(-1, len(bias)), bias.contiguous()).view(x.shape)
