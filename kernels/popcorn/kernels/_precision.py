"""The dtype in which a reference does its arithmetic."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """At least float32. Float64 stays, so that the judge can use the reference as its truth."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
