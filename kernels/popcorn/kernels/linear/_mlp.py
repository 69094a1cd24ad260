"""What the dense and the routed SwiGLU MLP share."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype in which torch multiplies these, autocast included."""
    dtype, kind = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors]), tensors[0].device.type
    autocast = kind != "meta" and dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast else dtype


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Each weight is [inputs, outputs]."""
    dtype = common_dtype(x, gate, up, down)
    x = x.to(dtype)
    return (F.silu(x @ gate.to(dtype)) * (x @ up.to(dtype))) @ down.to(dtype)
