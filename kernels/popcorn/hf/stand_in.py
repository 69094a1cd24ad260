"""A copy of a module for one call, in which some of its layers are functions. Other threads still see the module."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module


class _Function(functools.partial[Any]):
    """It has the attributes of the layer whose place it takes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)


def stand_in(module: Module, layers: Mapping[str, Callable[[Tensor], Any]]) -> Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    for name, function in layers.items():
        vars(copy)[name] = _Function(function)
        vars(copy)[name].layer = module._modules[name]
    return copy


def may_stand_in(attention: Any, functions: Mapping[str, Any]) -> bool:
    """Someone else's attention function may know the module by its identity, or keep state on it."""
    function = functions.get(attention.config._attn_implementation)
    return function is None or getattr(function, "__module__", "").startswith("transformers.")
