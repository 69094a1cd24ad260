"""Presents tensors to kernels as rows."""

import torch
from torch import Tensor


def as_rows(tensor: Tensor, width: int) -> tuple[Tensor, int]:
    """A tensor whose rows are dense, and the stride between them. It copies only if no one stride describes them."""
    if tensor.is_contiguous():
        return tensor, width
    rows = tensor.reshape(-1, width)
    return (rows, rows.stride(0)) if rows.stride(1) == 1 else (rows.contiguous(), width)


def fresh_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is None and tensor.is_contiguous():
        return torch.empty_like(tensor)
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def covering_block(width: int) -> int:
    return 1 << max(width - 1, 15).bit_length()
