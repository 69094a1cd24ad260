"""Whether a model computes the same with no masks, or when its tokens are laid out another way."""

import types
from typing import Any

import torch.nn.functional as F
from torch.nn import Module

from popcorn.hf.attention import takes_no_mask
from popcorn.hf.layers import DENSE, attentions_in, layers_of, layouts_of
from popcorn.hf.packing import FLASH
from popcorn.hf.swap import is_swapped, keeps_forward

# Their layers treat each token alone, attention aside.
_LAYER_HOMES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "torchao.", "popcorn.")
# Their hooks gather weights, collect outputs when asked to, and make the embeddings require a gradient.
_HOOK_HOMES = ("torch.distributed.fsdp", "transformers.utils.output_capturing", "transformers.modeling_utils")
# Eager attention is each model's own, and is not registered.
_ATTENTION_HOMES = {"eager": None, "sdpa": "transformers.integrations.sdpa_attention"}
_ATTENTION_HOMES |= dict.fromkeys(FLASH, "transformers.integrations.flash_attention")
_DYNAMIC_ROPES = ("dynamic", "longrope")


def is_tokenwise(root: Module, homes: tuple[str, ...] = _LAYER_HOMES) -> bool:
    """Whether it holds no code of someone else's, which may expect the batch's shape, and none that is compiled."""
    return all(_is_known(module, homes) for module in root.modules())


def _is_known(module: Module, homes: tuple[str, ...]) -> bool:
    own = vars(module)
    replaced = "forward" in own and not keeps_forward(module)
    if replaced or own.get("_compiled_call_impl") or not _is_from(type(module).forward, homes):
        return False
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks):
        if hooks and not all(_is_from(hook, _HOOK_HOMES) for hook in hooks.values()):
            return False
    return True


def _is_from(function: Any, homes: tuple[str, ...]) -> bool:
    return str(getattr(function, "__module__", "")).startswith(homes)


def attention_obstacle(config: Any) -> str | None:
    """Why Popcorn's causal attention may not be what this model computes."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    name = config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    home = function and getattr(function, "__globals__", {}).get("__name__", "")
    if name not in _ATTENTION_HOMES or home != _ATTENTION_HOMES[name]:
        return "its attention is not transformers' sdpa, eager or flash attention"
    # Context parallelism does this.
    if name == "sdpa" and not isinstance(F.scaled_dot_product_attention, types.BuiltinFunctionType):
        return "something else has replaced torch's scaled_dot_product_attention"
    both_ways = getattr(config, "use_bidirectional_attention", False) in (True, "all") or not getattr(
        config, "is_causal", True
    )
    return "its attention is not causal" if both_ways else None


def rows_obstacle(config: Any) -> str | None:
    """Why `attn` cannot stand in for its attention over whole rows."""
    return "flash attention needs no mask" if config._attn_implementation in FLASH else attention_obstacle(config)


def rope_settings(config: Any) -> str:
    """As text, since they may be nested by layer type. Their name varies between releases."""
    return str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))


def documents_obstacle(config: Any) -> str | None:
    if any(name in rope_settings(config) for name in _DYNAMIC_ROPES):
        return "its rotary embedding follows the batch's length"
    return attention_obstacle(config)


def _attends_causally(layer: Any, config: Any, homes: tuple[str, ...]) -> bool:
    return all(
        takes_no_mask(each) and getattr(each, "is_causal", True) and each.config is config and _is_known(each, homes)
        for each in attentions_in(layer)
    )


def _homes(base: Any) -> tuple[str, ...]:
    """A base model's own code was probed, wherever it is from."""
    return (*_LAYER_HOMES, type(base).__module__)


def may_use_documents(base: Any) -> bool:
    config, layers, homes = base.config, layers_of(base), _homes(base)
    allowed = DENSE in layouts_of(base) and (is_swapped(base) or all(map(attentions_in, layers)))
    causal = allowed and all(_attends_causally(layer, config, homes) for layer in layers)
    return causal and not documents_obstacle(config) and is_tokenwise(base, homes)


def may_leave_out_masks(base: Any) -> bool:
    """Only a layer and its attention see a mask, or the weights that eager attention returns."""
    config, homes = base.config, _homes(base)
    allowed = DENSE in layouts_of(base) and not rows_obstacle(config)
    return allowed and all(
        _attends_causally(each, config, homes) and _is_known(each, homes) for each in layers_of(base)
    )
