"""Cuts a head's rows into chunks, so that the logits of one exist at a time."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from popcorn import ArgumentError

USUAL_CHUNKS = 8
# The logits in a chunk: a small one is not worth its calls, and a large one takes gigabytes.
SMALL_CHUNK, LARGE_CHUNK = 2**22, 2**28


def chunks_of(x: Tensor, labels: Tensor, vocab: int, ignore_index: int) -> list[tuple[Tensor, Tensor]]:
    """Rows and their labels. Under torch.compile, some with ignored labels follow the real ones."""
    if x.shape[:-1] != labels.shape:
        raise ArgumentError(f"expected labels of shape {list(x.shape[:-1])}, like the input, got {list(labels.shape)}")
    rows, targets = x.reshape(labels.numel(), x.shape[-1]), labels.flatten()
    count = USUAL_CHUNKS
    if not torch.compiler.is_compiling():
        logits = len(rows) * vocab
        count = max(2, min(count, logits // SMALL_CHUNK), logits // LARGE_CHUNK)
        return list(zip(rows.tensor_split(count), targets.tensor_split(count), strict=True))
    # Equal chunks, so that one graph serves every length.
    size = (rows.shape[0] + count - 1) // count + 1
    spare = size * count - rows.shape[0]
    rows, targets = F.pad(rows, (0, 0, 0, spare)), F.pad(targets, (0, spare), value=ignore_index)
    return list(zip(rows.unflatten(0, (count, size)), targets.unflatten(0, (count, size)), strict=True))


def recomputed(function: Callable[..., Any], *inputs: Tensor) -> Any:
    """Holds only the inputs for the backward."""
    return checkpoint(function, *inputs, use_reentrant=False) if torch.is_grad_enabled() else function(*inputs)
