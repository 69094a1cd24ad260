"""Fingerprints a function in memory: its code, and every value that it reaches outside the installed libraries."""

import ast
import builtins
import functools
import importlib
import importlib.machinery
import os
import re
import sys
import threading
import types
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from popcorn.declare.spec import OpSpec
from popcorn.evidence.fingerprints import functions, members
from popcorn.evidence.fingerprints.contents import file_digest, is_installed, library_digest
from popcorn.evidence.fingerprints.members import BINARY, PLAIN, is_binary
from popcorn.evidence.fingerprints.syntax import SOURCE_FILE, Canonical, Digest, Reference, Use, core_name
from popcorn.torch_private import custom_op_definitions

_TORCHS_OPS = ("aten", "prims", "quantized", "c10d", "_c10d_functional", "inductor", "higher_order", "popcorn")


def declaration(spec: OpSpec) -> tuple[Any, ...]:
    """What an op computes and how it is judged. Its sizes and rules only say which cases are tried."""
    tensors = [(p.name, _axes(p.pattern), p.dtype_label, p.optional, p.domain) for p in spec.tensors]
    options = [(option.name, option.role, option.integer) for option in spec.options]
    shapes = (*map(_axes, spec.returns), spec.optional_returns, spec.rows, spec.lengths, spec.widths, spec.sized_by)
    judged = (*spec.hard_values.values(), spec.follows_autocast, spec.slack and spec.slack[0])
    declared = [function for function in (spec.without_added, spec.flaw_in) if function]
    return spec.reference, spec.empty_results, tuple(tensors), tuple(options), shapes, judged, *declared


def _axes(pattern: Any) -> str:
    return " ".join("*" * axis.variadic + axis.name for axis in pattern)


class LiveFingerprint:
    """Taken at registration, so that later edits to the file and counters that the code keeps do not count.

    What the module defines or registers further down is read when the value is first needed. Code that cannot be
    followed gives a value that is good for this registration only.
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
        self._own = {_module_of(roots[0]).partition(".")[0]} - {"torch", "triton", *sys.stdlib_module_names}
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
            self._add([uuid.uuid4().hex])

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
        if path[:2] == ["torch", "ops"] and set(path[2:3]).isdisjoint(_TORCHS_OPS) and dotted not in self._numbers:
            self._numbers[dotted] = len(self._numbers)
            self._later.append(functools.partial(self._add_custom_op, *path[2:4]))

    def _members(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield from members.of_class(value)
        elif isinstance(value, types.ModuleType):
            yield [file_digest(vars(value)["__file__"])] if is_binary(value) else _names_in(vars(value))
        elif any(kind.__name__ == "Op" and kind.__module__.startswith("popcorn.") for kind in type(value).__mro__):
            # Whatever dispatch runs in its place has been held to this.
            yield value.reference
        elif isinstance(value, torch.library.CustomOpDef):  # type: ignore[attr-defined]
            self._later.append(functools.partial(self._add_definition, value))
        else:
            yield from members.of_instance(value, self._is_library(type(value).__module__))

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
        if isinstance(value, types.ModuleType) and attributes and not is_binary(value):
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
        defined = sorted(custom_op_definitions().items())
        found: list[Any] = [op for key, op in defined if key.startswith(f"{namespace}::")]
        if name and (named := [op for key, op in defined if key.partition(".")[0] == f"{namespace}::{name}"]):
            return self._add(named)
        files = set(torch.ops.loaded_libraries)
        modules = [each for key, each in sorted(sys.modules.copy().items()) if not self._is_library(key)]
        mentions = re.compile(rf"""["']{re.escape(namespace)}(::|["'])""")
        for module in modules:
            path = str(getattr(module, "__dict__", {}).get("__file__"))
            if path.endswith(BINARY):
                files.add(path)
            elif path.endswith(".py") and mentions.search(text := Path(path).read_text()):
                code = Canonical(ast.parse(text))
                found.append(code.text)
                for each in code.references:
                    # A script's variables, such as its random tensors, are no part of its ops.
                    value = vars(module).get(each.path[0]) if each.level is None else None
                    if callable(value) or (value is not None and isinstance(value, (types.ModuleType, *PLAIN))):
                        self._add_variable(vars(module), each, last_chance=True)
        found += [file_digest(path) for path in sorted(files) if namespace.encode() in Path(path).read_bytes()]
        library = [library_digest(namespace)] if namespace in sys.modules and self._is_library(namespace) else []
        if not (namespace and (found or library)):
            raise LookupError("no code is known to define it")
        self._add([*found, *library])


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
