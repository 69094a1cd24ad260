"""The same values in awkward memory. Gaps hold NaN, so that reading one shows."""

from collections.abc import Callable

import torch
from torch import Tensor


def _filler(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0)


def _in_wider_rows(tensor: Tensor, width: int, columns: slice) -> Tensor:
    return _filler(tensor, (*tensor.shape[:-1], width))[..., columns].copy_(tensor)


def sliced(tensor: Tensor, position: int = 0) -> Tensor:
    width = tensor.shape[-1]
    return _in_wider_rows(tensor, width + 3 + 2 * position, slice(1, width + 1))


def padded(tensor: Tensor, position: int = 0) -> Tensor:
    """Aligned rows at a stride of their own, like q and k cut from one projection."""
    width = tensor.shape[-1]
    return _in_wider_rows(tensor, width + 32 + 16 * position, slice(16, width + 16))


def stepped(tensor: Tensor, position: int = 0) -> Tensor:
    return _in_wider_rows(tensor, 2 * tensor.shape[-1], slice(None, None, 2))


def misaligned(tensor: Tensor, position: int = 0) -> Tensor:
    return _filler(tensor, (tensor.numel() + 1,))[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor: Tensor, position: int = 0) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def swapped(tensor: Tensor, position: int = 0) -> Tensor:
    """Dense rows in another order, like heads and positions after an attention layer's transpose."""
    return tensor if tensor.dim() < 3 else tensor.transpose(-2, -3).contiguous().transpose(-2, -3)


def repeated(tensor: Tensor, position: int = 0) -> Tensor:
    return tensor if tensor.dim() < 2 else tensor[:1].clone().expand(tensor.shape)


Layout = Callable[[Tensor, int], Tensor]


def rearranged(tensor: Tensor, layout: Layout, position: int) -> Tensor:
    return layout(tensor, position) if tensor.dim() and tensor.numel() else tensor
