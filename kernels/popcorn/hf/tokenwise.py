"""Whether a model computes the same when its tokens are laid out another way."""

from typing import Any

from torch.nn import Module

from popcorn.hf.attention import takes_documents

# Their layers treat each token alone, attention aside.
_LAYER_HOMES = ("torch.", "transformers.", "peft.", "bitsandbytes.", "torchao.", "popcorn.")
# Their hooks gather weights, collect outputs when asked to, and make the embeddings require a gradient.
_HOOK_HOMES = ("torch.distributed.fsdp", "transformers.utils.output_capturing", "transformers.modeling_utils")
_DYNAMIC_ROPES = ("dynamic", "longrope")


def is_tokenwise(root: Module) -> bool:
    """Whether it holds no code of someone else's, which may expect the batch's shape, and none that is compiled."""
    for module in root.modules():
        own = vars(module)
        if "forward" in own or own.get("_compiled_call_impl") or not _is_from(type(module).forward, _LAYER_HOMES):
            return False
        for hooks in (
            module._forward_pre_hooks,
            module._forward_hooks,
            module._backward_pre_hooks,
            module._backward_hooks,
        ):
            if hooks and not all(_is_from(hook, _HOOK_HOMES) for hook in hooks.values()):
                return False
    return True


def _is_from(function: Any, homes: tuple[str, ...]) -> bool:
    return str(getattr(function, "__module__", "")).startswith(homes)


def attention_obstacle(attention: Any) -> str | None:
    """Why causal attention within documents may not be what this module computes."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = attention.config
    if getattr(attention, "attn_logit_softcapping", None) is not None:
        return "its attention has a soft cap"
    if config._attn_implementation != "sdpa" or ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward:
        return "its attention is not transformers' sdpa"
    if attention.attention_dropout:
        return "its attention has dropout"
    both_ways = getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True)
    if both_ways or not attention.is_causal:
        return "its attention is not causal"
    # The parameters may be nested by layer type.
    if any(name in str(config.rope_parameters) for name in _DYNAMIC_ROPES):
        return "its rotary embedding follows the batch's length"
    return None


def may_use_documents(base: Any) -> bool:
    attentions = (getattr(layer, "self_attn", None) for layer in base.layers)
    return all(takes_documents(each) and not attention_obstacle(each) for each in attentions) and is_tokenwise(base)
