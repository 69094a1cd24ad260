"""Fingerprints a function in memory: its code, and every value that it reaches outside the installed libraries."""

import ast
import builtins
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
import threading
import types
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from popcorn.declare.spec import OpSpec
from popcorn.evidence.fingerprints import functions
from popcorn.evidence.fingerprints.contents import file_digest, is_installed, library_digest, tensor_digest
from popcorn.evidence.fingerprints.syntax import SOURCE_FILE, Canonical, Digest, Reference, Use, core_name

PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.layout)
_BINARY = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_TORCHS_OPS = ("aten", "prims", "quantized", "c10d", "_c10d_functional", "inductor", "higher_order", "popcorn")
# What Triton's kernels, their autotuners and heuristics, and its constants were given.
_TRITONS_PARTS = ("fn", "value", "values", "configs", "reset_to_zero", "restore_value", "early_config_prune")
# What Python and autograd add to a class, which differs between their versions.
_ADDED_TO_CLASSES = re.compile(r"_[a-z0-9_]*[a-z]_|_abc_impl|_is_protocol|_backward_cls|_make|_replace|_asdict")
# The modules of locks, files, queues and streams, which bear on no result.
_STATELESS = ("_thread", "_io", "_queue", "torch.cuda.streams")
_THIS_PROCESS = uuid.uuid4().hex


def declaration(spec: OpSpec) -> tuple[Any, ...]:
    """What an op computes and how it is judged. Its sizes and rules only say which cases are tried."""
    tensors = [(p.name, _axes(p.pattern), p.dtype_label, p.optional, p.domain) for p in spec.tensors]
    options = [(option.name, option.role, option.integer) for option in spec.options]
    shapes = (*map(_axes, spec.returns), spec.optional_returns, spec.rows, spec.lengths, spec.widths, spec.sized_by)
    judged = (*spec.hard_values.values(), spec.follows_autocast, spec.slack and spec.slack[0])
    return spec.reference, spec.empty_results, tuple(tensors), tuple(options), shapes, judged


def _axes(pattern: Any) -> str:
    return " ".join("*" * axis.variadic + axis.name for axis in pattern)


class LiveFingerprint:
    """Taken at registration, so that later edits to the file and counters that the code keeps do not count.

    What the module defines or registers further down is read when the value is first needed. Code that cannot be
    followed gives a value that is good for this process only.
    """

    def __init__(self, *roots: object) -> None:
        self._reached: list[object] = []
        self._digest = Digest()
        self._numbers: dict[Any, int] = {}
        self._assigned: set[str] = set()
        self._later: list[Callable[[], None]] = []
        self._value: str | None = None
        self._lock = threading.RLock()
        # Registered code counts even if it is installed like a library.
        self._own = {_module_of(root).partition(".")[0] for root in roots[:1]} - {
            "torch",
            "triton",
            *sys.stdlib_module_names,
        }
        for root in roots:
            self._guarded(functools.partial(self._add, root, Use.BY_KEYWORD))

    @property
    def value(self) -> str:
        with self._lock:
            if self._value is None:
                for step in self._later:
                    self._guarded(step)
                self._later, self._numbers = [], {}
                self._value = self._digest.value()
            return self._value

    def reached(self) -> list[object]:
        """The objects that were looked into."""
        return self._reached if self.value else []

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception:
            self._add([_THIS_PROCESS])

    def _is_library(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package == "popcorn":
            return not module.startswith(("popcorn.kernels.", "popcorn.backends."))
        return package not in self._own and package != "__main__" and is_installed(package)

    def _add(self, value: Any, use: Use = Use.AS_VALUE) -> None:
        parts = self._digest.parts
        if type(value) in PLAIN:
            is_file = type(value) is str and SOURCE_FILE.fullmatch(value) and os.path.isfile(value)
            return self._add([file_digest(value)]) if is_file else parts.append(ascii(value))
        if name := self._library_name(value):
            return self._add_library(name)
        if isinstance(value, types.FunctionType):
            self._digest.add_use(use, value.__name__, value.__code__.co_varnames[: value.__code__.co_argcount])
        elif isinstance(value, type):
            self._digest.add_use(Use.AS_VALUE, value.__name__, ())
        if id(value) in self._numbers:
            return parts.append(f"#{self._numbers[id(value)]}")
        # Whether equal values that cannot change are one object or two is of no account.
        frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
        if not (frozen or isinstance(value, tuple | frozenset)):
            self._numbers[id(value)] = len(self._numbers)
        self._reached.append(value)
        parts.append("(")
        for member in self._members(value):
            self._add(member)
        parts.append(")")

    def _library_name(self, value: Any) -> str | None:
        """For what a library defines, as opposed to what it made for its caller."""
        if isinstance(value, types.ModuleType):
            return value.__name__ if self._is_library(value.__name__) else None
        home = _module_of(value)
        if home == "torch._ops" or home.startswith("torch._ops."):
            return f"torch.ops.{value}" if callable(value) and not isinstance(value, type) else None
        name = getattr(value, "__name__", None) if callable(value) else None
        if not isinstance(name, str) or not self._is_library(home):
            return None
        # Where torch defines these changes between its releases.
        for module in ("torch", "torch.nn.functional", home) if home.startswith("torch") else (home,):
            if getattr(sys.modules.get(module), "__dict__", {}).get(name) is value:
                return f"{module}.{name}"
        return f"{home}.{value.__qualname__}" if isinstance(value, type) else None

    def _add_library(self, dotted: str) -> None:
        path = dotted.split(".")
        self._digest.parts += [core_name(path) if path[0] == "popcorn" else dotted, library_digest(path[0])]
        if path[:2] == ["torch", "ops"] and not (path[2:] and path[2] in _TORCHS_OPS):
            self._later.append(functools.partial(self._add_custom_op, *path[2:4]))

    def _members(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from self._class(value)
        elif isinstance(value, types.ModuleType):
            yield [file_digest(vars(value)["__file__"])] if _is_binary(value) else _names_in(vars(value))
        elif any(kind.__name__ == "Op" and kind.__module__.startswith("popcorn.") for kind in type(value).__mro__):
            # Whatever dispatch runs in its place has been held to this.
            yield value.reference
        else:
            yield type(value)
            yield from self._contents(value)
            if not self._is_library(type(value).__module__) and not isinstance(value, enum.Enum | torch.nn.Module):
                yield getattr(value, "__dict__", None) if not dataclasses.is_dataclass(value) else _extras(value)
                yield [slots[1]] if isinstance(slots := object.__getstate__(value), tuple) else None

    def _contents(self, value: Any) -> Iterator[Any]:
        if isinstance(value, enum.Enum):
            yield from (value.name, value.value)
        elif isinstance(value, PLAIN):
            yield next(kind for kind in PLAIN if isinstance(value, kind)).__repr__(value)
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
        elif self._is_library(home := type(value).__module__) or _is_binary(sys.modules.get(home)):
            yield from self._library_object(value)

    def _library_object(self, value: Any) -> Iterator[Any]:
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
        elif isinstance(value, torch.library.CustomOpDef):
            self._later.append(functools.partial(self._add_definition, value))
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

    def _class(self, kind: type) -> Iterator[Any]:
        yield from (*kind.__bases__, type(kind))
        if _is_binary(sys.modules.get(kind.__module__)):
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

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        home = str(namespace.get("__name__"))
        if self._is_library(home):
            self._add_library(f"{home.partition('.')[0]}.{code.co_name}")
            yield getattr(function, "__wrapped__", None)
            # The compiler's wrapper holds its whole state, and should compute what it wraps.
            if not (home.startswith("torch._dynamo") and hasattr(function, "__wrapped__")):
                yield [_Cell(cell).get("") for cell in cells.values()]
            return
        source = functions.read(function)
        self._digest.add_code(source)
        self._assigned |= source.assigned
        if "modules" in source.reads:
            raise LookupError("it imports by a name that it works out")
        for reference in source.references:
            if reference.level is not None:
                self._later.append(functools.partial(self._add_import, reference, namespace.get("__package__") or ""))
            elif (head := reference.path[0]) in cells:
                self._add_variable(_Cell(cells[head]), reference)
            else:
                self._add_variable(namespace, reference)
        yield from (function.__defaults__, function.__kwdefaults__)
        yield {name: each for name, each in vars(function).items() if not name.startswith(("__", "_torch"))} or None
        beside = (Path(folder, name) for name in source.files for folder in (os.path.dirname(code.co_filename), ""))
        yield [file_digest(path) for path in beside if os.path.isfile(path)] or None
        yield _names_in(namespace) if "globals" in source.reads else None

    def _add_variable(self, namespace: Any, reference: Reference, last_chance: bool = False) -> None:
        (name, *attributes), use = reference.path, reference.use
        value = name if name == "__file__" else namespace.get(name, _UNBOUND)
        if isinstance(value, types.ModuleType) and self._is_library(value.__name__):
            return self._add_library(".".join((value.__name__, *attributes)))
        if isinstance(value, types.ModuleType) and attributes and not _is_binary(value):
            if last_chance:
                _attribute(value, attributes[0])
            return self._add_variable(vars(value), Reference(tuple(attributes), use), last_chance)
        if not last_chance and name != "__file__":
            size = len(value) if type(value) in (dict, list) else None
            self._later.append(functools.partial(self._read_again, namespace, reference, value, size))
        if value is _UNBOUND:
            return self._digest.parts.append(".".join(reference.path) if hasattr(builtins, name) else "unbound")
        self._digest.if_read["variables"].append(name)
        if library := self._library_name(value):
            return self._add_library(".".join((library, *attributes)))
        self._add(value, use)
        self._digest.parts += attributes

    def _read_again(self, namespace: Any, reference: Reference, before: Any, size: int | None) -> None:
        """The module may have gone on to bind the name, or to put functions in its table."""
        now = namespace.get(name := reference.path[0], _UNBOUND)
        if now is _UNBOUND and "__getattr__" in namespace and not hasattr(builtins, name):
            self._add([namespace["__getattr__"](name)])
        elif now is not before and (before is _UNBOUND or name not in self._assigned):
            self._digest.parts.append("later")
            self._add_variable(namespace, reference, last_chance=True)
        elif size is not None and now is before:
            added = list(now.items() if isinstance(now, dict) else enumerate(now))[size:]
            for key, each in added:
                if isinstance(each, types.FunctionType | type) and not self._is_library(_module_of(each)):
                    self._add([key, each])

    def _add_import(self, reference: Reference, package: str) -> None:
        """An import inside a function. A library stays unimported."""
        start = package.rsplit(".", reference.level - 1)[0].split(".") if reference.level else []
        path = (*start, *reference.path)
        if self._is_library(".".join(path)) and path[:2] != ("popcorn", "kernels"):
            return self._add_library(".".join(path))
        self._reached.append(reference)
        try:
            top = importlib.import_module(path[0])
        except ModuleNotFoundError as error:
            return self._digest.parts.append(f"lacks {error.name}")
        while path[1:] and isinstance(inner := _attribute(top, path[1]), types.ModuleType):
            top, path = inner, path[1:]
        self._add_variable({path[0]: top}, Reference(path, reference.use), last_chance=True)

    def _add_definition(self, op: Any) -> None:
        """A custom op's kernels, backward and fake."""
        given = {name: each for name, each in vars(op).items() if isinstance(each, (dict, *PLAIN)) or callable(each)}
        self._add({name: each for name, each in given.items() if _module_of(each) != "torch._ops" and each is not None})

    def _add_custom_op(self, namespace: str = "", name: str = "") -> None:
        """torch keeps the functions of `custom_op`s. For other ops, all the code that names their namespace counts."""
        from popcorn.torch_private import custom_op_definitions

        defined = sorted(custom_op_definitions().items())
        found: list[Any] = [op for key, op in defined if key.startswith(f"{namespace}::")]
        if name and (named := [op for key, op in defined if key.partition(".")[0] == f"{namespace}::{name}"]):
            return self._add(named)
        files = set(torch.ops.loaded_libraries)
        modules = [each for key, each in sorted(sys.modules.copy().items()) if not self._is_library(key)]
        mentions = re.compile(rf"""["']{re.escape(namespace)}(::|["'])""")
        for module in modules:
            path = str(getattr(module, "__dict__", {}).get("__file__"))
            if path.endswith(_BINARY):
                files.add(path)
            elif path.endswith(".py") and mentions.search(text := Path(path).read_text()):
                code = Canonical(ast.parse(text))
                values = (vars(module).get(each.path[0]) for each in code.references if each.level is None)
                kinds = (types.FunctionType, types.ModuleType, type, *PLAIN)
                found += [code.text, *(each for each in values if isinstance(each, kinds) or callable(each))]
        found += [file_digest(path) for path in sorted(files) if namespace.encode() in Path(path).read_bytes()]
        library = [library_digest(namespace)] if namespace in sys.modules and self._is_library(namespace) else []
        self._add([*found, *library] if namespace and (found or library) else [_THIS_PROCESS])


_UNBOUND = object()


class _Cell:
    """A closure's variable, read like a module's."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def __contains__(self, name: str) -> bool:
        return False

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default


def _is_binary(module: object) -> bool:
    return str(getattr(module, "__dict__", {}).get("__file__")).endswith(_BINARY)


def _names_in(namespace: dict[str, Any]) -> list[Any]:
    return [item for item in sorted(namespace.items()) if not item[0].startswith("__") or item[0] == "__getattr__"]


def _module_of(value: object) -> str:
    try:
        return str(getattr(value, "__module__", ""))
    except Exception:
        return ""


def _attribute(module: types.ModuleType, name: str) -> Any:
    """Loads it if it is lazy, or a submodule."""
    if not hasattr(module, name) and hasattr(module, "__path__"):
        return importlib.import_module(f"{module.__name__}.{name}")
    return getattr(module, name, None)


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
