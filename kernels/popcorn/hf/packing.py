"""Where a model's own attention may see packed documents, in a call with no mask."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
FLASH = ("flash_attention_2", "flash_attention_3", "flash_attention_4")


def document_starts(base: Any, given: dict[str, Any], shape: torch.Size, device: torch.device) -> Tensor | None:
    """A flag for each token, found with no wait for the GPU. None if nothing in the call can mark documents."""
    if base.config._attn_implementation in FLASH:
        return _from_boundaries(given, shape, device)
    positions = given.get("position_ids")
    if positions is None or cache_of(given) is not None:
        return None
    return F.pad(positions.to(device).diff() != 1, (1, 0), value=True).expand(shape)


def lengths_between(starts: Tensor) -> list[int]:
    return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).diff().tolist()


def cache_of(given: dict[str, Any]) -> Any:
    """Its name varies between releases."""
    cache = given.get("cache")
    return given.get("past_key_values") if cache is None else cache


def may_make_cache(base: Any, given: dict[str, Any]) -> bool:
    """Positions mark no documents beside a cache, but some models make theirs late, or not in training."""
    if base.config._attn_implementation in FLASH:
        return False
    asked = given.get("use_cache")
    wanted = getattr(base.config, "use_cache", False) if asked is None else asked
    return bool(wanted) and not (getattr(base, "gradient_checkpointing", False) and base.training)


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
