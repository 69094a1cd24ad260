"""A copy of a module for one call, in which some of its layers are functions. Other threads still see the module."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module


class _Function(functools.partial[Any]):
    """It has the attributes of the layer whose place it takes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)


QKV = ("q_proj", "k_proj", "v_proj")


def stand_in(module: Module, layers: Mapping[str, Callable[[Tensor], Any]]) -> Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    for name, function in layers.items():
        vars(copy)[name] = _Function(function)
        vars(copy)[name].layer = module._modules[name]
    return copy


def together(names: Sequence[str], compute: Callable[[Tensor], Sequence[Tensor]]) -> dict[str, Callable[[Tensor], Any]]:
    """Layers of one input. Whichever is called first computes them all, and the others collect their results."""
    waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def collect(place: int, x: Tensor) -> Tensor:
        if place not in waiting or waiting[place][0] is not x:
            waiting.update({at: (x, y) for at, y in enumerate(compute(x))})
        return waiting.pop(place)[1]

    return {name: functools.partial(collect, place) for place, name in enumerate(names)}


def may_stand_in(attention: Any, functions: Mapping[str, Any]) -> bool:
    """Someone else's attention function may know the module by its identity, or keep state on it."""
    function = functions.get(attention.config._attn_implementation)
    return function is None or getattr(function, "__module__", "").startswith("transformers.")
