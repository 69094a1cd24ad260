"""Finds a base model's layers and their attentions, and the layouts of a batch that it was seen to allow."""

import functools
from typing import Any

from torch import nn

from popcorn.hf.rebind import names_in
from popcorn.hf.replica import unwrapped
from popcorn.hf.swap import recipe

FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"
# With no mask: whole rows, documents within rows, and the real tokens of all rows as one.
DENSE, PACKED, FLAT = LAYOUTS = ("dense", "packed", "flat")
# The same, while images' features are added between the layers.
FEATURES = "features"


def layers_of(base: Any) -> Any:
    lists = (child for child in base._modules.values() if isinstance(child, nn.ModuleList))
    return base._modules.get("layers") or max(lists, key=len, default=())


@functools.cache
def _attends(kind: Any) -> bool:
    return any(FUNCTIONS in names_in(vars(each)["forward"]) for each in kind.__mro__ if "forward" in vars(each))


def attentions_in(layer: Any) -> list[Any]:
    """Through any wrapper. Whatever someone has put in an attention's place counts as one."""
    children = {name: unwrapped(child) for name, child in unwrapped(layer)._modules.items() if child is not None}
    foreign = "self_attn" in children and not type(children["self_attn"]).__module__.startswith("transformers")
    return [child for name, child in children.items() if _attends(child.__class__) or (foreign and name == "self_attn")]


def layouts_of(base: Any) -> tuple[str, ...]:
    """A base that an earlier release patched, or left alone, allows what its attentions do."""
    made = recipe(base)
    return LAYOUTS if len(made) < 6 else made[5]
