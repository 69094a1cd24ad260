"""Keeps torch's attention off cuDNN while a cache grows. Its plan for each new length costs more than a step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cuda

from popcorn.hf.batch import tokens_of
from popcorn.hf.packing import cache_of
from popcorn.hf.unmasked import grows

# Past this many pairs of a query and a key, cuDNN's faster kernel may repay its plan in one call.
MOST_PAIRS = 2**26


def meets_new_lengths(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a call of a base model."""
    cache, tokens = cache_of(kwargs), tokens_of(kwargs | {"input_ids": args[0]} if args else kwargs)
    if torch.is_grad_enabled() or cache is None or tokens is None or not grows(cache):
        return False
    rows, queries = tokens.shape[:2]
    return queries == 1 or rows * queries * (queries + cache.get_seq_length()) <= MOST_PAIRS


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """It stays on where the user has left no other kernel that takes a mask."""
    switches = cuda.cudnn_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    if switches:
        cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if switches:
            cuda.enable_cudnn_sdp(True)
