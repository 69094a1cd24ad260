"""Finds a base model's layers and their attentions, and the layouts of a batch that it was seen to allow."""

import functools
import inspect
from typing import Any

from torch import nn

from popcorn.hf.replica import unwrapped
from popcorn.hf.swap import recipe

FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
# With no mask: whole rows, documents within rows, and the real tokens of all rows as one.
DENSE, PACKED, FLAT = LAYOUTS = ("dense", "packed", "flat")


def layers_of(base: Any) -> Any:
    lists = (child for child in base._modules.values() if isinstance(child, nn.ModuleList))
    return base._modules.get("layers") or max(lists, key=len, default=())


@functools.cache
def _attends(kind: Any) -> bool:
    forward = inspect.unwrap(getattr(kind, "_popcorn_base", kind).forward)
    return FUNCTIONS in getattr(getattr(forward, "__code__", None), "co_names", ()) or "Attention" in kind.__name__


def attentions_in(layer: Any) -> list[Any]:
    """Through any wrapper around the layer or around them."""
    children = (unwrapped(child) for child in unwrapped(layer)._modules.values() if child is not None)
    return [child for child in children if _attends(type(child))]


def layouts_of(base: Any) -> tuple[str, ...]:
    """A base that an earlier release patched, or left alone, allows what its attentions do."""
    made = recipe(base)
    return LAYOUTS if len(made) < 6 else made[5]
