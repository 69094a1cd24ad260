"""What a class or an instance is made of, without what differs between processes or Python versions."""

import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import enum
import functools
import importlib
import importlib.machinery
import inspect
import logging
import os
import re
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from popcorn.evidence.fingerprints.contents import file_digest, is_installed, tensor_digest

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)
BINARY = tuple(importlib.machinery.EXTENSION_SUFFIXES)
# What Triton's kernels, their autotuners and heuristics, and its constants were given.
_TRITONS_PARTS = ("fn", "value", "values", "configs", "reset_to_zero", "restore_value", "early_config_prune")
# What Python and autograd add to a class, which differs between their versions.
_ADDED_TO_CLASSES = re.compile(r"_[a-z0-9_]*[a-z]_|_abc_impl|_is_protocol|_backward_cls|_make|_replace|_asdict")
# The modules of locks, files, queues and streams, which bear on no result.
_STATELESS = ("_thread", "_io", "_queue", "torch.cuda.streams")


def is_binary(module: object) -> bool:
    return str(getattr(module, "__dict__", {}).get("__file__")).endswith(BINARY)


def of_instance(value: Any, from_library: bool) -> Iterator[Any]:
    yield type(value)
    yield from _contents(value, from_library)
    if not from_library and not isinstance(value, enum.Enum | torch.nn.Module):
        yield _extras(value) if dataclasses.is_dataclass(value) else getattr(value, "__dict__", None)
        yield [slots[1]] if isinstance(slots := object.__getstate__(value), tuple) else None


def _contents(value: Any, from_library: bool) -> Iterator[Any]:
    if isinstance(value, enum.Enum):
        yield from (value.name, value.value)
    elif isinstance(value, PLAIN):
        yield vars(next(kind for kind in PLAIN if isinstance(value, kind)))["__repr__"](value)
    elif isinstance(value, dict | types.MappingProxyType):
        yield from (each for item in list(value.items()) for each in item)
        yield value.default_factory if isinstance(value, collections.defaultdict) else None
    elif isinstance(value, tuple | list):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=lambda each: getattr(each, "__qualname__", None) or ascii(each))
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{list(value.shape)}{'' if value.is_meta else tensor_digest(value)}"
    elif dataclasses.is_dataclass(value):
        # A new field of one of Popcorn's domains must leave alone the ops that do not set it.
        for field in dataclasses.fields(value):
            given = getattr(value, field.name, None)
            if not (type(given) in PLAIN and ascii(given) == ascii(field.default)):
                yield from (field.name, given)
    elif isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule):
        state = {"": value._orig_mod} if "_orig_mod" in value._modules else vars(value)
        yield {name: each for name, each in state.items() if not (isinstance(each, dict | set) and not each)}
    elif from_library or is_binary(sys.modules.get(type(value).__module__)):
        yield from _library_object(value)


def _library_object(value: Any) -> Iterator[Any]:
    home, state = type(value).__module__, getattr(value, "__dict__", {})
    if isinstance(value, functools.partial | functools.partialmethod):
        yield from (value.func, *value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.BuiltinFunctionType):
        owner = value.__self__ if type(value.__self__).__module__ != "pybind11_builtins" else None
        module = sys.modules.get(value.__module__ or "") or owner
        if value.__module__ and not isinstance(module, types.ModuleType):
            raise LookupError("the extension that it comes from is unknown")
        yield from (value.__name__, module)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield from (value.fget, value.fset)
    elif isinstance(value, functools.cached_property):
        yield value.func
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, os.PathLike):
        yield [os.fspath(value)]
    elif isinstance(value, contextvars.ContextVar):
        with contextlib.suppress(LookupError):
            yield [contextvars.Context().run(value.get)]
    elif isinstance(value, ctypes.CDLL):
        yield [file_digest(value._name) if os.path.isfile(value._name) else value._name]
    elif isinstance(value, torch.library.Library):
        yield value.ns
    elif isinstance(value, torch.jit.ScriptFunction):
        yield [re.sub(r"#.*", "", str(value.inlined_graph))]
    elif home.startswith("triton") and ("fn" in state or "value" in state):
        yield from (state.get(name) for name in _TRITONS_PARTS)
        yield from (state.get(f"{when}_hook") for when in ("pre", "post") if state.get(f"user_defined_{when}_hook"))
        yield from map(str, getattr(state.get("fn"), "__annotations__", {}).values())
    elif "__wrapped__" in state:
        yield state["__wrapped__"]
    elif home.startswith("popcorn."):
        yield [each for each in state.values() if isinstance(each, PLAIN) or hasattr(each, "reference")]
    elif isinstance(value, types.SimpleNamespace):
        yield state
    elif not isinstance(value, logging.Logger | logging.Handler | type(os.environ)):
        yield _pickled_state(value)


def of_class(kind: type) -> Iterator[Any]:
    yield from (*kind.__bases__, type(kind))
    if is_binary(sys.modules.get(kind.__module__)):
        yield sys.modules[kind.__module__]
        return
    fields = getattr(kind, "_fields", None) or [*getattr(kind, "__dataclass_fields__", ())]
    yield from (name for name in fields if isinstance(name, str))
    for name, member in sorted({**vars(kind), **getattr(kind, "__members__", {})}.items()):
        if _is_written(name, member):
            yield from (name, member)
    for name, default in getattr(kind, "_field_defaults", {}).items():
        yield from (name, default)
    for field in getattr(kind, "__dataclass_fields__", {}).values():
        yield None if field.default_factory is dataclasses.MISSING else field.default_factory


def _extras(instance: Any) -> dict[str, Any] | None:
    state = getattr(instance, "__dict__", {})
    return {name: each for name, each in state.items() if name not in instance.__dataclass_fields__} or None


def _pickled_state(value: Any) -> list[Any]:
    """What would rebuild it. Raises if that cannot be told."""
    try:
        recipe = value.__reduce_ex__(4)
    except Exception:
        if libraries := [
            each for each in (getattr(value, "_objects", None) or {}).values() if type(each) is ctypes.CDLL
        ]:
            return [value.__name__, *libraries]
        if type(value).__module__ in _STATELESS:
            return []
        raise
    if isinstance(recipe, str):
        return [recipe]
    return [list(each) if isinstance(each, Iterator) else each for each in recipe[1:]]


def _is_written(name: str, member: object) -> bool:
    """Whether a class has this member from its author."""
    function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
    if isinstance(function, types.FunctionType):
        code, home = getattr(inspect.unwrap(function), "__code__", None), function.__globals__.get("__name__")
        generated = code is not None and code.co_filename == "<string>" and name.startswith("__")
        wraps = hasattr(function, "__wrapped__") or not name.startswith("_")
        return not generated and (wraps or home not in ("dataclasses", "collections", "enum", "typing", "reprlib"))
    if inspect.isdatadescriptor(member) and not isinstance(member, property):
        return not is_installed(type(member).__module__.partition(".")[0])
    if name.startswith("__"):
        return callable(member) and not isinstance(
            function, type | types.BuiltinFunctionType | types.WrapperDescriptorType
        )
    return not (_ADDED_TO_CLASSES.fullmatch(name) or name in ("_fields", "_field_defaults"))
