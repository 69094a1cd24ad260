"""The forward of a base model, which builds no mask where attention is plainly causal.

transformers finds that out from the values of `position_ids`, even if it made them itself. Eager code waits for the GPU
to do so. Compiled code cannot, so it gets an explicit mask, which keeps attention off its fastest kernels.
"""

import inspect
from typing import Any

import torch

from popcorn.hf.batch import Order
from popcorn.hf.documents import DOCUMENTS
from popcorn.hf.layers import LAYOUTS
from popcorn.hf.norms import relay_for
from popcorn.hf.plans import meets_new_lengths, without_cudnn
from popcorn.hf.rebind import rebound
from popcorn.hf.relay import RELAY
from popcorn.hf.swap import Forward
from popcorn.hf.unmasked import HARMLESS, without_masks

MASK = "create_causal_mask"
# The keyword under which a decoding step hands down a copy of the base model, which runs in its place.
TWIN = "popcorn_twin"
# Earlier releases spell the embeddings another way.
_ALWAYS_GIVEN = ("config", "inputs_embeds", "input_embeds", "position_ids", "cache_position")
_POSITIONS = ("position_ids", "cache_position")
_USUAL = HARMLESS | {DOCUMENTS, "output_attentions"}


class Unbuilt(dict[str, Any]):
    """A model around the base takes it for masks that are ready, and hands it on.

    It holds what that model was given, from which it would have built them.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__()
        self.given = {name: given.get(name) for name in ("attention_mask", "cache_position")}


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
        self = kwargs.pop(TWIN, self)
        if type(handed := kwargs.get("attention_mask")) is Unbuilt:
            kwargs |= {name: value for name, value in handed.given.items() if name in kwargs}
        if attn and not torch.compiler.is_compiling() and meets_new_lengths(args, kwargs):
            with without_cudnn():
                return laid_out(self, *args, **kwargs)
        return laid_out(self, *args, **kwargs)

    def laid_out(self: Any, *args: Any, **kwargs: Any) -> Any:
        readable = attn_varlen and len(args) < 2 and not torch.compiler.is_compiling()
        if not (readable and (batch := Order.take(self, kwargs | {"input_ids": args[0]} if args else kwargs))):
            return run(self, *args, **kwargs)
        outputs = run(self, **batch.given, return_dict=True)
        outputs.last_hidden_state = batch.in_rows(outputs.last_hidden_state)
        return outputs

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        # What an unknown argument brings may be added to the hidden states in place, between two layers.
        usual = add_rms_norm and all(name in _USUAL or isinstance(value, int | None) for name, value in kwargs.items())
        relay = {RELAY: found} if usual and (found := relay_for(self)) else {}
        if attn and len(args) < 2 and not torch.compiler.is_compiling():
            given = kwargs | {"input_ids": args[0]} if args else kwargs
            if changes := without_masks(self, given, attn_varlen):
                return original(self, *args, **kwargs | changes, **relay)
        may_be_packed = len(args) > 1 or any(kwargs.get(name) is not None for name in _POSITIONS)
        return (original if may_be_packed else unpacked)(self, *args, **kwargs, **relay)

    return forward
