"""What every backend needs in order to honour an op's contract."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn import KERNELS, DispatchError


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def refuse_second_order(*ignored: object) -> None:
    """Call it in a backward. A kernel's gradient has no graph, so higher-order terms would silently be zero."""
    if torch.is_grad_enabled():
        raise DispatchError("this kernel has no second-order gradient: for create_graph=True, pass backend='torch'")


def first_order(output: Tensor) -> Tensor:
    """`refuse_second_order` for the result of a library's own autograd function."""
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(refuse_second_order)
    return output


def dense(tensor: Tensor) -> Tensor:
    """Contiguous and 16-byte aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def private_copy(tensor: Tensor) -> Tensor:
    """For a library that overwrites what it is given."""
    return tensor.clone(memory_format=torch.contiguous_format)


def product_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype in which `torch.nn.functional.linear` multiplies these."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return torch.promote_types(x.dtype, weight.dtype)


def library_call(adapter: Callable[..., Any]) -> Callable[..., Any]:
    """Runs an adapter on its tensors' device. Libraries cannot launch on empty inputs, so those go to the reference
    of the op that the adapter is named after.
    """

    @functools.wraps(adapter)
    def call(first: Tensor, *rest: Any) -> Any:
        if first.numel() == 0:
            return KERNELS[adapter.__name__].reference(first, *rest)
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                return adapter(first, *rest)
        return adapter(first, *rest)

    return call
