"""Reads what one of PEFT's LoRA layers would compute if it were called now."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from popcorn.hf.float8 import is_float8, is_learning
from popcorn.hf.swap import is_plain
from popcorn.hf.wrappers import home

_LAYERS = "peft.tuners.lora.layer"
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_NOT_CALLED = "it or a layer within has hooks, a wrapper, or sharded or quantised weights"


class Adapted(NamedTuple):
    """`x @ weight.T + bias + scale * dropout(x) @ a.T @ b.T`, where `dropout` is the share that is dropped.

    `float8` is the base layer, if that is to compute its own part in float8.
    """

    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float
    bias: Tensor | None
    dropout: float
    float8: nn.Module | None = None


@functools.cache
def _is_pefts_linear(kind: Any, forward: Any) -> bool:
    return (kind.__module__, kind.__name__, home(forward)) == (_LAYERS, "Linear", _LAYERS)


def _parameters(linear: Any, unwatched: Callable[[Any], bool]) -> tuple[Tensor, Tensor | None] | None:
    if not (type(linear) is nn.Linear or is_float8(linear)) or not unwatched(linear):
        return None
    # Reading a parameter as an attribute is slow, but FSDP1 may keep it as one.
    own = linear._parameters
    weight, bias = (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (linear.weight, linear.bias)
    return (weight, bias) if weight is not None and type(weight) in _PLAIN_TENSORS else None


def read(layer: Any, unwatched: Callable[[Any], bool] = is_plain) -> Adapted | str:
    """Its state, or why only its own forward will do."""
    kind: Any = type(layer)
    # Releases of PEFT without `lora_variant` tell their variants apart in other ways.
    if not _is_pefts_linear(kind, kind.forward) or "lora_variant" not in vars(layer):
        return "it is not PEFT's own plain LoRA layer"
    inner = layer._modules
    if not unwatched(layer) or (base := _parameters(inner["base_layer"], unwatched)) is None:
        return _NOT_CALLED
    if layer.disable_adapters or layer.merged:
        return "its adapters are disabled or merged"
    if not layer.cast_input_dtype_enabled:
        return "its input cast is disabled"
    found, firsts, own = [], inner["lora_A"]._modules, inner["base_layer"]
    float8 = own if type(own) is not nn.Linear and is_learning(own) else None
    for name in layer.active_adapters:
        if name not in firsts:
            continue
        if name in layer.lora_variant:
            return "its adapter is a variant, such as DoRA"
        a, b = _parameters(firsts[name], unwatched), _parameters(inner["lora_B"]._modules[name], unwatched)
        dropout, scale = inner["lora_dropout"]._modules[name], layer.scaling[name]
        if a is None or b is None or type(dropout) not in (nn.Identity, nn.Dropout) or not unwatched(dropout):
            return _NOT_CALLED
        if a[1] is not None or b[1] is not None or type(scale) not in (float, int):
            return "its adapter has a bias, or a scale that is no plain number"
        share = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        found.append(Adapted(base[0], a[0], b[0], scale, base[1], share, float8))
    return found[0] if len(found) == 1 else _joined(found)


def _joined(adapters: list[Adapted]) -> Adapted | str:
    """Several adapters are one, of the sum of their ranks."""
    if not adapters:
        return "it has no active adapter"
    if any(each.dropout for each in adapters):
        return "it has several active adapters, and dropout"
    a, b = torch.cat([each.a for each in adapters]), torch.cat([each.b * each.scale for each in adapters], 1)
    return adapters[0]._replace(a=a, b=b, scale=1.0)
