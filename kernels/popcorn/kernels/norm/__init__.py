"""Normalisations over the last axis. Each returns its input's dtype, with or without autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from popcorn import Free, Sizes, Use

EPS = Free(probe=0.1, low=0.0)
# Llama 3 8B, GPT-2, gpt-oss, Llama 3 70B.
HIDDEN_SIZES = (4096, 768, 2880, 8192)


def model_sizes(dim: str, widths: tuple[int, ...] = HIDDEN_SIZES, uses: Sequence[Use] = ()) -> Sizes:
    return Sizes(models=[{dim: width} for width in widths], uses=uses)


def working_dtype(x: Tensor, *others: Tensor | None) -> torch.dtype:
    """torch's GPU norms accumulate in float32 by themselves; on a CPU, or with mixed dtypes, the inputs must widen."""
    dtypes = [tensor.dtype for tensor in (x, *others) if tensor is not None]
    if x.is_cuda and all(dtype == x.dtype for dtype in dtypes):
        return x.dtype
    return torch.float64 if torch.float64 in dtypes else torch.float32
