"""The forward of a model that builds its text's masks itself, so that an image's tokens may see each other.

With text alone it leaves them to the base model, which can then do without.
"""

import inspect
from typing import Any

import torch

from popcorn.hf.batch import tokens_of
from popcorn.hf.mask import Unbuilt, base_forward
from popcorn.hf.packing import cache_of, may_make_cache
from popcorn.hf.swap import Forward, by_name, is_plain, own_recipe
from popcorn.hf.transfer import is_readable
from popcorn.hf.unmasked import HARMLESS

# They are zero on text.
MARKS = ("token_type_ids", "mm_token_type_ids")
_TEXT = HARMLESS | {*MARKS, "labels", "output_attentions"}


def outer_forward(stock: Any, child: str) -> Forward:
    """`child` names the base model."""
    original = stock.forward
    parameters = list(inspect.signature(original).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**by_name(names, args), **kwargs}
        if torch.compiler.is_compiling() or not _leaves_masks(self._modules[child], given):
            return original(self, *args, **kwargs)
        return original(self, **given | {"attention_mask": Unbuilt(given)})

    return forward


def _leaves_masks(base: Any, given: dict[str, Any]) -> bool:
    if own_recipe(base)[:1] != (base_forward,) or not is_plain(base) or base._compiled_call_impl:
        return False
    mask, cache, tokens = given.get("attention_mask"), cache_of(given), tokens_of(given)
    if tokens is None or not all(name in _TEXT or value is None for name, value in given.items()):
        return False
    if mask is not None and not (is_readable(mask) and mask.dim() == 2):
        return False
    # These masks come before the base's cache, so they would see documents where its own would not.
    if mask is None and cache is None and given.get("position_ids") is not None and may_make_cache(base, given):
        return False
    marks = [given[name] for name in MARKS if given.get(name) is not None]
    # One token's mask is not worth a wait for the GPU.
    return not marks or (tokens.shape[1] > 1 and all(is_readable(each) and not each.any() for each in marks))
