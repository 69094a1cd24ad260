"""The dtype in which a reference does its arithmetic."""

import functools

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """At least float32. Float64 stays, so that the judge can use the reference as its truth."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype in which torch multiplies these, autocast included."""
    dtype, kind = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors]), tensors[0].device.type
    autocast = kind != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast else dtype
