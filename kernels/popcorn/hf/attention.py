"""An attention's own forward, with another `apply_rotary_pos_emb`, and another kernel when it is given no mask."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from popcorn.hf.attending import STEADY, attend
from popcorn.hf.documents import DOCUMENTS
from popcorn.hf.layers import FUNCTIONS
from popcorn.hf.lora import around_attention
from popcorn.hf.rebind import names_in, rebinding_obstacle, rebound
from popcorn.hf.rotation import ROTATION, STYLES, with_head_norms
from popcorn.hf.swap import Forward, recipe

EAGER = "eager_attention_forward"


def interface_obstacle(stock: Any) -> str | None:
    if reason := rebinding_obstacle(stock.forward, FUNCTIONS):
        return reason
    namespace = inspect.unwrap(stock.forward).__globals__
    own = EAGER not in namespace or getattr(namespace[EAGER], "__globals__", None) is namespace
    return None if own else f"something else has replaced {EAGER}"


class _Through:
    """Earlier releases index the attention functions, and name the eager one themselves."""

    def __init__(self, own: Any, function: Callable[..., Any]) -> None:
        self._own, self._function = own, function

    def get_interface(self, *key: Any) -> Callable[..., Any]:
        return functools.partial(self._function, self._own.get_interface(*key))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._function, self._own[name])


def through(stock: Any, function: Callable[..., Any]) -> dict[str, Any]:
    """What to rebind in a forward, so that it calls `function` with its own attention function first."""
    # Registering a function would need another name in the config, which other models may share and which is saved.
    names = inspect.unwrap(stock.forward).__globals__
    changes: dict[str, Any] = {FUNCTIONS: _Through(names.get(FUNCTIONS), function)}
    if EAGER in names and "get_interface" not in names_in(stock.forward):
        changes[EAGER] = functools.partial(function, names[EAGER])
    return changes


def attention_forward(
    stock: Any, rotary: Any = True, unmasked: bool = False, lora: bool = False, head_norms: bool = False
) -> Forward:
    """`rotary` pairs each rotating function's name with its style. Pickles from earlier releases have a flag."""
    if head_norms:
        return with_head_norms(attention_forward(stock, rotary, unmasked, lora))
    if lora:
        return around_attention(attention_forward(stock, rotary, unmasked))
    styles = ((ROTATION, "halves"),) if rotary is True else rotary or ()
    rotation = {name: STYLES[style].function for name, style in styles}
    usual = rebound(stock.forward, **rotation)
    if not unmasked:
        return usual
    dispatched = rebound(stock.forward, **rotation, **through(stock, attend))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (dispatched if DOCUMENTS in kwargs or STEADY in kwargs else usual)(self, *args, **kwargs)

    return forward


def takes_no_mask(module: Any) -> bool:
    return recipe(module)[:3:2] == (attention_forward, True)
