"""A weight as a matrix product reads it."""

import torch
from torch import Tensor


def operand_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    cast = weight.dtype is not torch.float64 and not weight.is_meta and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if cast else weight.dtype


def operand(weight: Tensor) -> Tensor:
    """What torch would keep for the backward: autocast's copy, or a view, which outlasts a new `weight.data`."""
    return weight.to(operand_dtype(weight)).view_as(weight)
