"""An attention's own forward, with another `apply_rotary_pos_emb`, and another kernel when it is given no mask."""

import functools
import inspect
import types
from typing import Any

from popcorn.hf.attending import STEADY, attend
from popcorn.hf.documents import DOCUMENTS
from popcorn.hf.lora import around_attention
from popcorn.hf.rebind import rebinding_obstacle, rebound
from popcorn.hf.rotation import ROTATION, rotate, with_head_norms
from popcorn.hf.swap import Forward, recipe

EAGER = "eager_attention_forward"
FUNCTIONS = "ALL_ATTENTION_FUNCTIONS"


def interface_obstacle(stock: Any) -> str | None:
    namespace = inspect.unwrap(stock.forward).__globals__
    if getattr(namespace.get(EAGER), "__globals__", None) is not namespace:
        return f"something else has replaced {EAGER}"
    return rebinding_obstacle(stock.forward, FUNCTIONS) or rebinding_obstacle(stock.forward, "get_interface")


def attention_forward(
    stock: Any, rotary: bool = True, unmasked: bool = False, lora: bool = False, head_norms: bool = False
) -> Forward:
    if head_norms:
        return with_head_norms(attention_forward(stock, rotary, unmasked, lora))
    if lora:
        return around_attention(attention_forward(stock, rotary, unmasked))
    rotation = {ROTATION: rotate} if rotary else {}
    usual = rebound(stock.forward, **rotation)
    if not unmasked:
        return usual
    # Registering a function would need another name in the config, which other models may share and which is saved.
    functions = inspect.unwrap(stock.forward).__globals__[FUNCTIONS]
    ours = types.SimpleNamespace(get_interface=lambda *key: functools.partial(attend, functions.get_interface(*key)))
    dispatched = rebound(stock.forward, **rotation, **{FUNCTIONS: ours})

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (dispatched if DOCUMENTS in kwargs or STEADY in kwargs else usual)(self, *args, **kwargs)

    return forward


def takes_no_mask(module: Any) -> bool:
    return recipe(module)[:3:2] == (attention_forward, True)
