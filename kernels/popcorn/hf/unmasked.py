"""Finds the calls of a base model whose masks would say no more than attention's own options can."""

import weakref
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.attending import STEADY
from popcorn.hf.batch import UNDERSTOOD, positions_fit, tokens_of, unknown_in
from popcorn.hf.documents import DOCUMENTS, Documents, no_mask
from popcorn.hf.layers import PACKED, layouts_of
from popcorn.hf.packing import cache_of, document_starts, lengths_between, may_make_cache
from popcorn.hf.tokenwise import may_leave_out_masks

# A new plan costs cuDNN about as much as it saves in some dozens of steps.
REPEATS = 16
HARMLESS = UNDERSTOOD | {
    "cache",
    "past_key_values",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_hidden_states",
    "output_router_logits",
}
# The keys that these give always end at the last query.
_GROWING = (
    *("transformers.cache_utils", "DynamicCache", "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)


class _Shapes:
    """The batch shapes that are worth a plan: the first, and any that comes many times in a row."""

    def __init__(self, first: torch.Size) -> None:
        self._steady, self._last, self._run = {first}, first, 0

    def is_steady(self, shape: torch.Size) -> bool:
        self._last, self._run = shape, self._run + 1 if shape == self._last else 1
        if self._run >= REPEATS:
            self._steady.add(shape)
        return shape in self._steady


# By model, then by grad mode, since training and evaluation have shapes and plans of their own.
_shapes: weakref.WeakKeyDictionary[Any, dict[bool, _Shapes]] = weakref.WeakKeyDictionary()


def _is_steady(base: Any, shape: torch.Size) -> bool:
    return _shapes.setdefault(base, {}).setdefault(torch.is_grad_enabled(), _Shapes(shape)).is_steady(shape)


def without_masks(base: Any, given: dict[str, Any], packing: bool) -> dict[str, Any] | None:
    """The keywords to change in the call, or None if it needs transformers' masks."""
    if (tokens := tokens_of(given)) is None:
        return None
    shape, device = tokens.shape[:2], tokens.device
    if DOCUMENTS in given:
        return {STEADY: _is_steady(base, shape)} if given[DOCUMENTS].dense else None
    cache, mask = cache_of(given), given.get("attention_mask")
    if not (_is_understood(base, given, shape) and grows(cache) and may_leave_out_masks(base)):
        return None
    past = 0 if cache is None else cache.get_seq_length()
    if mask is not None and not _hides_nothing(base.config, mask, shape, past):
        return None
    changes: dict[str, Any] = {"attention_mask": no_mask(device)}
    starts = document_starts(base, given, shape, device) if mask is None else None
    if starts is not None and len(lengths := lengths_between(starts.cpu())) > shape[0]:
        allowed = packing and PACKED in layouts_of(base) and not may_make_cache(base, given)
        return changes | {DOCUMENTS: Documents(lengths, device, packed=True)} if allowed else None
    return changes | {STEADY: not past and _is_steady(base, shape)}


def _is_understood(base: Any, given: dict[str, Any], shape: torch.Size) -> bool:
    # Earlier releases take the positions from `cache_position`, and may then find documents in them.
    unplaced = given.get("position_ids") is None and cache_of(given) is None
    stands_for_positions = unplaced and given.get("cache_position") is not None
    others = unknown_in(base, given, shape) - HARMLESS
    return (
        all(name == "output_attentions" and given[name] is False for name in others)
        and not (base.config.output_attentions or stands_for_positions)
        and positions_fit(given, shape)
    )


def grows(cache: Any) -> bool:
    kinds = () if cache is None else {type(cache), *map(type, getattr(cache, "layers", ()))}
    return all(kind.__module__ == _GROWING[0] and kind.__name__ in _GROWING[1:] for kind in kinds)


def _hides_nothing(config: Any, mask: Any, shape: torch.Size, past: int) -> bool:
    if type(mask) is not Tensor or mask.shape != (shape[0], past + shape[1]):
        return False
    # One token's mask is small, so a decoding step waits for the GPU only where transformers would.
    window = None if getattr(config, "layer_types", None) else getattr(config, "sliding_window", None)
    if shape[1] == 1 and (config._attn_implementation != "sdpa" or (window and past + 1 >= window)):
        return False
    return bool(mask.all())
