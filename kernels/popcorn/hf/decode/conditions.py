"""Whether a model's step may be recorded, and what a recording takes for granted."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig

from popcorn.call.settings import settings
from popcorn.hf import swap
from popcorn.hf.mask import base_forward
from popcorn.hf.tokenwise import attention_obstacle, documents_obstacle, is_tokenwise, may_use_documents
from popcorn.hf.wrappers import links

PREPARE = "prepare_inputs_for_generation"
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_AS_THEY_ARE = frozenset((bool, int, float, str, type(None), torch.dtype))
_UNREAD = ("generation_config", "_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks")


def base_of(model: Any) -> Any:
    bases = [each for each in model.modules() if swap.recipe(each)[:1] == (base_forward,)]
    return bases[0] if len(bases) == 1 else None


def has_own(model: Any, method: str) -> bool:
    kind = getattr(model, "_popcorn_base", type(model))
    return method in vars(model) or getattr(kind, method) is not vars(GenerationMixin)[method]


def obstacle(model: Any) -> str | None:
    own = [name for name in ("_sample", "_update_model_kwargs_for_generation") if has_own(model, name)]
    # PEFT sets this one, to add its virtual tokens.
    if own or PREPARE in vars(model):
        return f"it has its own {[*own, PREPARE][0]}"
    if model.config.is_encoder_decoder or (base := base_of(model)) is None:
        return "it is not one stack of patched decoder layers"
    if reason := documents_obstacle(base.config):
        return reason
    sharded = any(type(each).__module__.startswith("torch.distributed") for each in model.modules())
    if sharded or any(type(each) not in _PLAIN_TENSORS for each in model.parameters()):
        return "its weights are sharded or quantised"
    # Under `parametrize.cached` a step would keep reading the weights of the call that recorded it.
    stepped = [*base.modules(), *(model.get_output_embeddings() or base).modules()]
    if any(map(nn.utils.parametrize.is_parametrized, stepped)):
        return "its weights are parametrised"
    if len({each.device for each in model.parameters()}) > 1:
        return "its weights lie on several devices"
    if _is_watched(model, base):
        return "it has hooks, compiled parts or layers that are not known, which a replay would not run"
    return None if may_use_documents(base) else "not all its attention can go without a mask"


def _is_watched(model: Any, base: Any) -> bool:
    wrapped = type(model).forward not in links(model.forward)
    hooks = model._forward_hooks or model._forward_pre_hooks or swap.all_modules_have_hooks()
    homes = ("torch.", "transformers.", "peft.", "popcorn.", type(base).__module__)
    known = all(is_tokenwise(child, homes) for child in model.children())
    return bool(wrapped or hooks or model._compiled_call_impl or not known)


def assumptions(model: Any, device: torch.device) -> list[Any]:
    """All that a step reads but the weights' values: where they lie, each module's settings, and torch's modes."""
    found: list[Any] = [torch.is_inference_mode_enabled(), torch.are_deterministic_algorithms_enabled()]
    found.append(torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type))
    found += swap.all_modules_have_hooks(), _float32_precision(), attention_obstacle(model.config.get_text_config())
    _describe(model, found, set())
    return found


def _float32_precision() -> Any:
    """torch refuses the older way to ask once the newer has been used."""
    return getattr(torch.backends.cuda.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()


def dispatch_state() -> list[Any]:
    """It changes when a call may come to run another kernel."""
    routers = (each for each in list(settings.routers) if each._generation or each.scope.current())
    return [settings.objective, {each.serial: (each._generation, each.scope.current()) for each in routers}]


def _describe(value: Any, found: list[Any], seen: set[int]) -> None:
    kind = type(value)
    if kind in _PLAIN_TENSORS:
        found += value.data_ptr(), value.dtype, value.shape, value.stride()
    elif isinstance(value, dict | list | tuple | set):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            if type(each) in _AS_THEY_ARE:
                found += name, each
            elif name in _UNREAD or (isinstance(each, dict | set) and not each):
                continue
            elif name == "_forward_hooks":
                # Each time checkpointing is switched on, as GRPO does after generating, it adds the same hook again.
                found.append({*map(_identity, each.values())})
            else:
                found.append(name)
                _describe(each, found, seen)
    elif isinstance(value, nn.Module | PreTrainedConfig) and id(value) not in seen:
        seen.add(id(value))
        found += kind, id(getattr(kind, "forward", None))
        _describe(vars(value), found, seen)
    else:
        found.append(_identity(value))


def _identity(value: Any) -> Any:
    """Never an object that could keep the model alive."""
    return value if isinstance(value, Number) else id(getattr(value, "__code__", value))
