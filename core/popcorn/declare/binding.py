"""Checks a call's arguments against the declaration and names its case."""

import math
import numbers
from typing import Any, NoReturn

import torch
from torch import Tensor

from popcorn.declare.case import Case, dtype_name
from popcorn.declare.options import Choice, Switch, expectation
from popcorn.declare.shapes import show
from popcorn.declare.spec import Arguments, OpSpec, OptionParam, TensorParam
from popcorn.errors import ArgumentError


def name_arguments(spec: OpSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    try:
        bound = spec.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(f"{spec.describe()}: {error}") from None
    bound.apply_defaults()
    lists = [option.name for option in spec.options if option.sequence and type(bound.arguments[option.name]) is list]
    return with_masks(spec, {**bound.arguments, **{name: tuple(bound.arguments[name]) for name in lists}})


def as_mask(value: Any) -> Any:
    """Trainers make masks of integers or floats, in which all but 0 is true."""
    return value != 0 if isinstance(value, Tensor) and value.dtype is not torch.bool else value


def with_masks(spec: OpSpec, arguments: Arguments) -> Arguments:
    return {**arguments, **{name: as_mask(arguments[name]) for name in spec.masks}}


def bind(spec: OpSpec, arguments: Arguments, tensor_type: type[Any] = Tensor) -> tuple[Case, torch.device]:
    """Raises ArgumentError, naming the argument, what was expected and what came."""
    dims: dict[str, int] = {}
    sources: dict[str, tuple[str, Any]] = {}
    dtypes, trainable, formulas = {}, [], []
    device = None
    for param in spec.tensors:
        name = param.name
        tensor = arguments[name]
        if not isinstance(tensor, tensor_type):
            if tensor is None and param.optional:
                continue
            _refuse(spec, name, f"a tensor {show(param.pattern)}", type(tensor).__name__)
        dtypes[name] = dtype = dtype_name(tensor.dtype)
        if param.dtypes is not None and dtype not in param.dtypes:
            _refuse(spec, name, f"a tensor of {param.dtype_label} dtype", dtype)
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            _refuse(spec, name, f"a tensor on {device}, like {spec.tensors[0].name}", f"one on {tensor.device}")
        if tensor.requires_grad:
            trainable.append(name)
        formulas += _match(spec, param, tuple(tensor.shape), dims, sources)
    for name in spec.sized_by:
        if type(arguments[name]) is not int or arguments[name] < 1:
            _refuse(spec, name, "an integer from 1", repr(arguments[name]))
        dims[name] = arguments[name]
    for param, axis, size in formulas:
        if size != axis.size(dims):
            expected = f"shape {show(param.pattern)} with {axis.name} = {axis.size(dims)}"
            _refuse(spec, param.name, expected, list(arguments[param.name].shape))
    for rule in spec.rules:
        if not rule.holds(dims):
            given = ", ".join(f"{name}={size}" for name, size in dims.items())
            culprit = arguments[rule.argument]
            got = f"shape {list(culprit.shape)}" if isinstance(culprit, tensor_type) else repr(culprit)
            _refuse(spec, rule.argument, rule.expected, f"{got} ({given})")

    assert device is not None
    options = {option.name: _option(spec, option, arguments[option.name]) for option in spec.options}
    grad = tuple(trainable) if torch.is_grad_enabled() else ()
    return Case(dims, dtypes, options, grad, autocast_on(device) if spec.follows_autocast else None), device


def autocast_on(device: torch.device) -> str | None:
    kind = device.type
    if torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return dtype_name(torch.get_autocast_dtype(kind))
    return None


def _match(
    spec: OpSpec, param: TensorParam, shape: tuple[int, ...], dims: dict[str, int], sources: dict[str, tuple[str, Any]]
) -> list[Any]:
    """Adds the tensor's dims to `dims`, and returns its formula axes, which must wait for the other tensors."""
    pattern = param.pattern
    spare = len(shape) - len(pattern)
    if spare and (spare < -1 or not any(axis.variadic for axis in pattern)):
        _refuse(spec, param.name, f"shape {show(pattern)}", list(shape))
    formulas, place = [], 0
    for axis in pattern:
        name, variadic, formula = axis
        seen: Any = shape[place : place + spare + 1] if variadic else shape[place]
        place += spare + 1 if variadic else 1
        if formula:
            formulas.append((param, axis, seen))
        elif name not in sources:
            sources[name] = (param.name, seen)
            dims[name] = math.prod(seen) if variadic else seen
        elif sources[name][1] != seen:
            source, first = sources[name]
            wanted = f"leading dimensions {list(first)}" if variadic else f"{name} = {first}"
            _refuse(spec, param.name, f"shape {show(pattern)} with {wanted}, as in {source}", list(shape))
    return formulas


def _option(spec: OpSpec, option: OptionParam, value: Any) -> Any:
    role = option.role
    if isinstance(role, Choice):
        if isinstance(value, Tensor):
            _refuse(spec, option.name, "a plain value", "a tensor")
        if role.closed:
            if value not in role.values:
                _refuse(spec, option.name, "one of " + ", ".join(map(repr, role.values)), repr(value))
            return role.values[role.values.index(value)]
        return value
    if value is None and isinstance(role, Switch) and role.off is None:
        return None
    plain = int if option.integer else float
    numeric = type(value) is plain or isinstance(value, numbers.Integral if option.integer else numbers.Real)
    # True as a window or an index is always a slip, while False as a rate reads as none.
    numeric = numeric and not (option.integer and isinstance(value, bool))
    if not (numeric and role.low <= value <= role.high):
        _refuse(spec, option.name, expectation(role, option.integer), repr(value))
    return plain(value)


def _refuse(spec: OpSpec, argument: str, expected: str, got: object) -> NoReturn:
    raise ArgumentError(f"{spec.name}: argument '{argument}': expected {expected}, got {got}")
