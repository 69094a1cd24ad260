"""What the dense and the routed SwiGLU MLP share."""

import torch.nn.functional as F
from torch import Tensor

from popcorn.kernels._precision import common_dtype


def gated_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Each weight is [inputs, outputs]."""
    dtype = common_dtype(x, gate, up, down)
    x = x.to(dtype)
    return (F.silu(x @ gate.to(dtype)) * (x @ up.to(dtype))) @ down.to(dtype)
