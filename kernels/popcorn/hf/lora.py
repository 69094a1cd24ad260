"""Puts the adapted projections of an attention or an MLP on the LoRA ops.

PEFT's layers are read at each call and never changed, so adapters may come, go and change after the patch.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from popcorn.call.recompute import Turn, current_region
from popcorn.hf.lora_state import Adapted, read
from popcorn.hf.stand_in import QKV, may_stand_in, stand_in, together
from popcorn.hf.swap import Forward, all_modules_have_hooks
from popcorn.kernels import lora_linear, lora_mlp, lora_qkv
from popcorn.nn.operand import operand_dtype
from popcorn.torch_private import any_autocast, saving_hooks

_MLP = ("gate_proj", "up_proj", "down_proj")
_PROJECTIONS = frozenset((*QKV, *_MLP, "o_proj", "qkv_proj", "gate_up_proj"))


def obstacles(module: Module) -> dict[str, str | None]:
    """For each projection that has a LoRA adapter now, why PEFT's own forward would run."""
    layers = {name: each for name, each in module.named_children() if name in _PROJECTIONS and hasattr(each, "lora_A")}
    return {name: state if isinstance(state := read(layer), str) else None for name, layer in layers.items()}


def foreseen(module: Module, x: Callable[[int], Tensor], gate: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The ops that its adapters would call now, with their arguments. `x` makes an input of a given width."""
    states = {name: read(layer) for name, layer in module.named_children() if name in _PROJECTIONS}
    adapted = {name: state for name, state in states.items() if type(state) is Adapted and not state.float8}
    for op, names, last in ((lora_qkv, QKV, ()), (lora_mlp, _MLP, (gate,))):
        if layers := _sharing(adapted, names):
            yield op.name, (x(layers[0].a.shape[1]), *(each for layer in layers for each in layer[:3]), 1.0, *last)
            adapted = {name: layer for name, layer in adapted.items() if name not in names}
    for layer in adapted.values():
        given = x(layer.a.shape[1])
        yield lora_linear.name, (given, *layer[:4], given if layer.dropout else None)


def _adapted(module: Module) -> dict[str, Adapted]:
    # Compiled code keeps PEFT's layers, whose casts and adds Inductor fuses.
    if torch.compiler.is_compiling():
        return {}
    layers = {name: each for name, each in module._modules.items() if type(each) is not Linear and name in _PROJECTIONS}
    if not layers:
        return {}
    region = saving_hooks(True) and current_region()
    turn = region.turn("lora") if region else Turn("lora")
    if fused := turn.run:
        # A checkpoint's recomputation must save what its forward did, though hooks have come or gone since.
        states = {name: read(layer, lambda _: True) for name, layer in layers.items() if fused(name)}
    else:
        states = {} if all_modules_have_hooks() else {name: read(layer) for name, layer in layers.items()}
    adapted = {name: state for name, state in states.items() if type(state) is Adapted}
    turn.run = fused or frozenset(adapted).__contains__
    return adapted


def _operand(x: Tensor) -> Tensor:
    """Cast here, autocast leaves fewer mixes of dtypes for an op to be proven on."""
    return x.to(operand_dtype(x)) if any_autocast() else x


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def _project(layer: Adapted, x: Tensor) -> Tensor:
    given, x = x, _operand(x)
    # A CPU's usual dropout would round 1 / (1 - p) to the input's dtype.
    dropped = torch.native_dropout(x, layer.dropout, True)[0] if layer.dropout else None
    if layer.float8:
        source, y = (x if dropped is None else dropped).flatten(0, -2), layer.float8(given)
        a, b = layer.a.to(y.dtype), layer.b.to(y.dtype)
        return torch.addmm(y.flatten(0, -2), source @ a.T, b.T, alpha=layer.scale).view(y.shape)
    return _biased(lora_linear(x, layer.weight, layer.a, layer.b, layer.scale, dropped), layer.bias)


def _sharing(adapted: Mapping[str, Adapted], names: Sequence[str]) -> list[Adapted]:
    """These layers, if all are adapted. With dropout they would each read another input."""
    layers = [adapted[name] for name in names if name in adapted and not adapted[name].dropout]
    return layers if len(layers) == len(names) and not any(layer.float8 for layer in layers) else []


def _arguments(layers: Sequence[Adapted]) -> tuple[Any, ...]:
    """Each layer's three tensors, then the one scale that an op takes."""
    first, second, third = layers
    if first.scale == second.scale == third.scale:
        return *first[:3], *second[:3], *third[:3], first.scale
    return *(tensor for each in layers for tensor in (each.weight, each.a, each.b * each.scale)), 1.0


def _shared_qkv(layers: Sequence[Adapted]) -> dict[str, Callable[[Tensor], Tensor]]:
    def project(x: Tensor) -> list[Tensor]:
        results = lora_qkv(_operand(x), *_arguments(layers))
        return [_biased(y, layer.bias) for y, layer in zip(results, layers, strict=True)]

    return together(QKV, project)


def _stand_in(module: Module, adapted: Mapping[str, Adapted]) -> Module:
    each_alone = {name: functools.partial(_project, layer) for name, layer in adapted.items()}
    layers = _sharing(adapted, QKV)
    return stand_in(module, {**each_alone, **_shared_qkv(layers)} if layers else each_alone)


def around_attention(inner: Forward) -> Forward:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (adapted := _adapted(self)) and may_stand_in(self, ALL_ATTENTION_FUNCTIONS):
            self = _stand_in(self, adapted)
        return inner(self, *args, **kwargs)

    return forward


def around_mlp(inner: Forward, gate: str, whole: bool) -> Forward:
    """With `whole`, it is the MLP that `lora_mlp` computes."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        if not (adapted := _adapted(self)):
            return inner(self, x)
        if whole and (layers := _sharing(adapted, _MLP)) and all(each.bias is None for each in layers):
            return lora_mlp(_operand(x), *_arguments(layers), gate)
        return inner(_stand_in(self, adapted), x)

    return forward
