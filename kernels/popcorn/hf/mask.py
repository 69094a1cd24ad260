"""The forward of a base model, which builds no mask where attention is plainly causal.

transformers finds that out from the values of `position_ids`, even if it made them itself. Eager code waits for the GPU
to do so. Compiled code cannot, so it gets an explicit mask, which keeps attention off its fastest kernels.
"""

import inspect
from typing import Any

import torch

from popcorn.hf.norms import relay_for
from popcorn.hf.rebind import rebound
from popcorn.hf.relay import RELAY
from popcorn.hf.swap import Forward
from popcorn.hf.unmasked import without_masks

MASK = "create_causal_mask"


def base_forward(
    stock: Any, causal_mask: bool = True, attn: bool = False, attn_varlen: bool = False, add_rms_norm: bool = False
) -> Forward:
    """The others are the switches, which pickles from earlier releases lack."""
    original = stock.forward
    create = inspect.unwrap(original).__globals__[MASK]

    def mask(*, config: Any, inputs_embeds: Any, position_ids: Any, **rest: Any) -> Any:
        causal = config._attn_implementation == "sdpa" and getattr(config, "is_causal", True)
        if causal and all(value is None for value in rest.values()):
            return None
        return create(config=config, inputs_embeds=inputs_embeds, position_ids=position_ids, **rest)

    unpacked = rebound(original, create_causal_mask=mask) if causal_mask else original

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        relay = {RELAY: found} if add_rms_norm and (found := relay_for(self)) else {}
        if attn and len(args) < 2 and not torch.compiler.is_compiling():
            given = kwargs | {"input_ids": args[0]} if args else kwargs
            if changes := without_masks(self, given, attn_varlen):
                return original(self, *args, **kwargs | changes, **relay)
        may_be_packed = len(args) > 1 or kwargs.get("position_ids") is not None
        return (original if may_be_packed else unpacked)(self, *args, **kwargs, **relay)

    return forward
