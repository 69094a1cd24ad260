"""A copy of a module to probe: the same code and settings, random parameters on the CPU, and little to compute.

It reads no weight, so the module may be on any device, sharded or quantised.
"""

import copy
import types
import weakref
from collections.abc import Callable, Mapping
from inspect import isroutine
from typing import Any

import torch
from torch import Tensor, nn

from popcorn.hf.swap import stock_class

RANK = 16
MOST_RANDOM_ELEMENTS = 2**21
# Where PEFT, FSDP1, checkpointing and `torch.compile` keep the module that they wrap.
_WRAPPED = ("base_layer", "original_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_MACHINERY = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "_compiled_call_impl"}
_SIMPLE = (bool, int, float, str, tuple, type(None))
_FLATTENED: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def unwrapped(module: Any) -> Any:
    inner = next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
    return module if inner is None else unwrapped(inner)


def is_linear(module: Any) -> bool:
    """Quantised layers count. A model's own subclass, such as a router, does not."""
    module = unwrapped(module)
    if not all(type(getattr(module, name, None)) is int for name in ("in_features", "out_features")):
        return False
    stock = stock_class(module)
    return stock.__name__.endswith("Linear") or not stock.__module__.startswith("transformers.models.")


def settings_of(module: Any) -> dict[str, Any]:
    """Its numbers, flags and names."""
    public = ((name, value) for name, value in vars(module).items() if name[0] != "_" and name != "training")
    return {name: value for name, value in public if isinstance(value, _SIMPLE)}


def likeness(module: Any, known: dict[Any, str] | None = None) -> str:
    """The same for modules that differ only in their weights and their layer's number, which one probe serves."""
    module, known = unwrapped(module), {} if known is None else known
    if module not in known:
        settings = {name: value for name, value in settings_of(module).items() if name != "layer_idx"}
        held = vars(module).items()
        shared = [id(value) for name, value in held if name == "config" or (callable(value) and isroutine(value))]
        children = {name: likeness(child, known) for name, child in module._modules.items() if child is not None}
        known[module] = str(hash(repr((id(stock_class(module)), shared, settings, shapes_of(module), children))))
    return known[module]


def shapes_of(module: Any) -> dict[str, tuple[int, ...]]:
    """Of its own parameters, whole, however they are sharded."""
    own = {name: getattr(each, "ds_shape", each.shape) for name, each in module._parameters.items() if each is not None}
    return {name: tuple(shape) for name, shape in (own | _FLATTENED.get(module, {})).items()}


def note_flattened(model: nn.Module) -> None:
    """FSDP1 keeps the shapes of a module's parameters on a wrapper further up."""
    for wrapper in model.modules():
        if (flat := getattr(vars(wrapper).get("_handle"), "flat_param", None)) is not None:
            for (name, owner, _), shape in zip(flat._param_infos, flat._shapes, strict=True):
                _FLATTENED.setdefault(owner, {})[name] = shape


def _endless(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Random values of any shape, in next to no memory."""
    values = torch.empty(sum(shape), dtype=dtype).normal_(std=shape[-1] ** -0.5)
    return values.as_strided(shape, [1] * len(shape))


class _ThinLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype) -> None:
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.weight = nn.Parameter(_endless((outputs, inputs), dtype), requires_grad=False)
        self.down, self.up = (
            torch.randn(rows, n, dtype=dtype) * rows**-0.5 for rows, n in ((inputs, RANK), (RANK, outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.matmul(x @ self.down, self.up)


class Replicator:
    """`sizes` maps widths to smaller ones. `setting` may change any other, and `instead` replace a module within."""

    def __init__(
        self,
        dtype: torch.dtype = torch.float64,
        sizes: Mapping[int, int] | None = None,
        setting: Callable[[str, Any], Any] = lambda name, value: value,
        instead: Callable[[Any], nn.Module | None] = lambda module: None,
    ) -> None:
        self._dtype, self._sizes, self._setting, self._instead = dtype, sizes or {}, setting, instead
        self._copies: dict[int, Any] = {}
        self._pairs: list[tuple[Any, Any]] = []

    def __call__(self, module: Any) -> Any:
        module = unwrapped(module)
        if id(module) not in self._copies:
            other = self._instead(module)
            self._copies[id(module)] = (
                (self._linear if is_linear(module) else self._module)(module) if other is None else other
            )
        return self._copies[id(module)]

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each module whose own code was copied, with its copy."""
        return self._pairs

    def _size(self, size: int) -> int:
        return self._sizes.get(size, size)

    def _linear(self, module: Any) -> nn.Module:
        inputs, outputs = self._size(module.in_features), self._size(module.out_features)
        if min(inputs, outputs) > 8 * RANK:
            return _ThinLinear(inputs, outputs, self._dtype)
        linear = nn.Linear(inputs, outputs, bias=False, device="meta")
        linear.weight = self._parameter((outputs, inputs))
        if getattr(module, "bias", None) is not None:
            linear.bias = self._parameter((outputs,))
        return linear

    def _parameter(self, whole: tuple[int, ...]) -> nn.Parameter:
        shape = tuple(map(self._size, whole))
        if torch.Size(shape).numel() > MOST_RANDOM_ELEMENTS:
            return nn.Parameter(_endless(shape, self._dtype), requires_grad=False)
        values = torch.randn(shape, dtype=self._dtype)
        return nn.Parameter(values * shape[-1] ** -0.5 if len(shape) > 1 else 0.7 + 0.3 * values)

    def _tensor(self, tensor: Tensor) -> Tensor:
        shape, smooth = tuple(map(self._size, tensor.shape)), tensor.is_floating_point()
        if tensor.is_meta or type(tensor) is not Tensor or shape != tensor.shape:
            return torch.rand(shape, dtype=self._dtype) if smooth else torch.zeros(shape, dtype=tensor.dtype)
        return tensor.detach().to("cpu", self._dtype if smooth else tensor.dtype, copy=True)

    def _module(self, module: Any) -> Any:
        from_kind = next(kind for kind in type(module).__mro__ if not _is_added(kind))
        new: Any = object.__new__(from_kind)
        self._copies[id(module)] = new
        nn.Module.__init__(new)
        self._pairs.append((module, new))
        kept = {name: value for name, value in vars(module).items() if name not in _MACHINERY}
        vars(new).update({name: self._value(name, value) for name, value in kept.items() if not _is_runtime(name)})
        new._parameters.update(dict.fromkeys(module._parameters))
        for name, shape in shapes_of(module).items():
            vars(new).pop(name, None)
            new._parameters[name] = None if name == "_flat_param" else self._parameter(shape)
        new._buffers.update({name: self._value(name, value) for name, value in module._buffers.items()})
        new._modules.update({name: self._value(name, value) for name, value in module._modules.items()})
        return new

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self(value.__self__))
        if hasattr(type(value), "model_type"):
            return self._config(value)
        if name == "gradient_checkpointing":
            return False
        if type(value) in (tuple, torch.Size) and all(type(each) is int for each in value):
            return type(value)(map(self._size, value))
        value = copy.copy(value) if type(value) in (list, dict, set) else value
        return self._setting(name, self._size(value) if type(value) is int else value)

    def _config(self, config: Any) -> Any:
        if id(config) not in self._copies:
            new = self._copies[id(config)] = object.__new__(type(config))
            vars(new).update({name: self._value(name, value) for name, value in vars(config).items()})
        return self._copies[id(config)]


def _is_added(kind: type[Any]) -> bool:
    """Whether the patch or FSDP2 has derived it from the module's own class."""
    return hasattr(kind, "_popcorn_base") or kind.__module__.startswith("torch.distributed.")


def _is_runtime(name: str) -> bool:
    return name.startswith(("_popcorn", "__composable", "_old_"))


def replica(module: Any, sizes: Mapping[int, int] | None = None) -> Any:
    """In float64, and in training mode. `sizes` maps widths to smaller ones. Call it within `probing`."""
    return Replicator(sizes=sizes)(module)
