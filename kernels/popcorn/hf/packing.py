"""Where a model's own attention may see packed documents, in a call with no mask."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.hf.rebind import names_in
from popcorn.hf.swap import stock_class

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
FLASH = ("flash_attention_2", "flash_attention_3", "flash_attention_4")


def document_starts(base: Any, given: dict[str, Any], shape: torch.Size, device: torch.device) -> Tensor | None:
    """A flag for each token, found with no wait for the GPU. None if nothing in the call can mark documents."""
    if base.config._attn_implementation in FLASH:
        return _from_boundaries(given, shape, device)
    positions = given.get("position_ids")
    if positions is None or cache_of(given) is not None:
        return None
    if may_make_cache(base, given) and _makes_cache_whenever_asked(stock_class(base).forward):
        return None
    return F.pad(positions.to(device).diff() != 1, (1, 0), value=True).expand(shape)


def lengths_between(starts: Tensor) -> list[int]:
    return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).diff().tolist()


def cache_of(given: dict[str, Any]) -> Any:
    """Its name varies between releases."""
    cache = given.get("cache")
    return given.get("past_key_values") if cache is None else cache


def may_make_cache(base: Any, given: dict[str, Any]) -> bool:
    """Positions mark no documents beside a cache, but not every model makes one whenever it is asked to."""
    if base.config._attn_implementation in FLASH:
        return False
    asked = given.get("use_cache")
    wanted = getattr(base.config, "use_cache", False) if asked is None else asked
    return bool(wanted) and not (getattr(base, "gradient_checkpointing", False) and base.training)


@functools.cache
def _makes_cache_whenever_asked(forward: Any) -> bool:
    names = names_in(forward)
    return "DynamicCache" in names and "training" not in names


def _from_boundaries(given: dict[str, Any], shape: torch.Size, device: torch.device) -> Tensor | None:
    """No flag is set unless queries and keys have the same boundaries, which cover the tokens."""
    if any(given.get(name) is None for name in _BOUNDARIES):
        return None
    edges, of_keys = (given[name].to(device) for name in _BOUNDARIES[:2])
    if edges.shape != of_keys.shape or edges.dim() != 1 or len(edges) < 2:
        return None
    total = shape.numel()
    usable: Tensor = (edges == of_keys).all() & (edges.diff() >= 0).all() & (edges[0] == 0) & (edges[-1] == total)
    starts = torch.zeros(total + 1, dtype=torch.bool, device=device).index_fill_(0, edges.long().clamp(0, total), True)
    return starts[:total].view(shape) & usable
