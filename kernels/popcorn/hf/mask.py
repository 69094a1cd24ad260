"""The forward of a base model, which builds no mask where attention is plainly causal.

transformers finds that out from the values of `position_ids`, even if it made them itself. Eager code waits for the GPU
to do so. Compiled code cannot, so it gets an explicit mask, which keeps attention off its fastest kernels.
"""

import inspect
from typing import Any

import torch

from popcorn.hf.batch import Order
from popcorn.hf.layers import LAYOUTS
from popcorn.hf.norms import relay_for
from popcorn.hf.rebind import rebound
from popcorn.hf.relay import RELAY
from popcorn.hf.swap import Forward
from popcorn.hf.unmasked import without_masks

MASK = "create_causal_mask"
_ALWAYS_GIVEN = ("config", "inputs_embeds", "position_ids")


def base_forward(
    stock: Any,
    causal_mask: bool = True,
    attn: bool = False,
    attn_varlen: bool = False,
    add_rms_norm: bool = False,
    layouts: tuple[str, ...] = LAYOUTS,
) -> Forward:
    """The flags are the switches. Pickles from earlier releases lack them, and the `layouts` that it allows."""
    original = stock.forward
    create = inspect.unwrap(original).__globals__.get(MASK)

    def mask(*args: Any, **given: Any) -> Any:
        config: Any = given.get("config")
        causal = not args and config._attn_implementation == "sdpa" and getattr(config, "is_causal", True)
        if causal and all(value is None for name, value in given.items() if name not in _ALWAYS_GIVEN):
            return None
        return create(*args, **given)

    unpacked = rebound(original, create_causal_mask=mask) if causal_mask else original

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        readable = attn_varlen and len(args) < 2 and not torch.compiler.is_compiling()
        if not (readable and (batch := Order.take(self, kwargs | {"input_ids": args[0]} if args else kwargs))):
            return run(self, *args, **kwargs)
        outputs = run(self, **batch.given, return_dict=True)
        outputs.last_hidden_state = batch.in_rows(outputs.last_hidden_state)
        return outputs

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        relay = {RELAY: found} if add_rms_norm and (found := relay_for(self)) else {}
        if attn and len(args) < 2 and not torch.compiler.is_compiling():
            given = kwargs | {"input_ids": args[0]} if args else kwargs
            if changes := without_masks(self, given, attn_varlen):
                return original(self, *args, **kwargs | changes, **relay)
        may_be_packed = len(args) > 1 or kwargs.get("position_ids") is not None
        return (original if may_be_packed else unpacked)(self, *args, **kwargs, **relay)

    return forward
