"""Fingerprints a function in memory: its source, the values it closes over, and the non-library code it reaches."""

import ast
import builtins
import copy
import dataclasses
import functools
import inspect
import linecache
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch

from popcorn.evidence.fingerprints.released.syntax import Canonical, digest

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
SMALL_TENSOR = 4096


class LiveFingerprint:
    """Taken at registration, so that later edits to the file and counters that the code keeps do not count.

    Names that the module defines further down are read when the value is first needed.
    """

    def __init__(self, *roots: object) -> None:
        self._parts: list[str] = []
        self.seen: dict[int, object] = {}
        self._later: list[tuple[dict[str, Any], tuple[str, ...]]] = []
        self._value: str | None = None
        self.met_popcorn = False
        # Registered code counts even if it is installed like a library.
        self._own_packages = {_package(root) for root in roots[:1]} - {"torch", "functools", "builtins", "popcorn"}
        for root in roots:
            self._add(root)

    @property
    def value(self) -> str:
        if self._value is None:
            for namespace, dotted in list(self._later):
                if dotted[0] in namespace:
                    self._add(_follow(namespace[dotted[0]], dotted[1:]))
            self._value = digest(self._parts)
        return self._value

    def _add(self, value: Any) -> None:
        if isinstance(value, PLAIN):
            self._parts.append(ascii(value))
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            self.met_popcorn |= _is_popcorns(value)
            for part in self._members(value):
                self._add(part)

    def _members(self, value: Any) -> Iterator[Any]:
        if isinstance(value, types.FunctionType):
            yield from self._function(value)
        elif isinstance(value, type):
            yield value.__name__
            if not self._is_library(value):
                yield from value.__bases__
                yield from (item for item in vars(value).items() if _is_class_member(*item))
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, dict):
            yield from value.items()
        elif isinstance(value, tuple | list):
            yield from value
        elif isinstance(value, set | frozenset):
            yield from sorted(ascii(item) for item in value if isinstance(item, PLAIN))
        elif isinstance(value, torch.Tensor):
            small = value.numel() <= SMALL_TENSOR and not value.is_meta
            yield f"{value.dtype}{list(value.shape)}{value.tolist() if small else ''}"
        else:
            yield from self._instance(value)

    def _instance(self, value: Any) -> Iterator[Any]:
        yield type(value)
        if isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, types.BuiltinFunctionType):
            yield value.__name__
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif dataclasses.is_dataclass(value):
            yield from (getattr(value, field.name) for field in dataclasses.fields(value))
        elif not self._is_library(type(value)) or isinstance(value, types.SimpleNamespace):
            yield getattr(value, "__dict__", None)
        else:
            # Where wrappers keep what they wrap: functools, Triton's kernels and constants, custom ops, Popcorn's ops.
            for name in ("__wrapped__", "fn", "value", "_init_fn", "reference"):
                yield inspect.getattr_static(value, name, None)

    def _function(self, function: types.FunctionType) -> Iterator[Any]:
        if self._is_library(function, function.__globals__.get("__name__")):
            yield function.__name__
            yield getattr(function, "__wrapped__", None)
            return
        code = function.__code__
        nodes = _definitions(code, function.__globals__)
        sources = [Canonical(node) for node in nodes]
        yield from (source.text for source in sources) if sources else _bytecode(code)
        yield from (function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:
                continue
        used = set(_global_names(code))
        names = {dotted for source in sources for dotted in source.names} or {(name,) for name in used}
        for dotted in sorted(dotted for dotted in names if dotted[0] in used):
            if dotted[0] in function.__globals__:
                yield _follow(function.__globals__[dotted[0]], dotted[1:])
            elif not hasattr(builtins, dotted[0]):
                self._later.append((function.__globals__, dotted))

    def _is_library(self, value: Any, module: str | None = None) -> bool:
        module = module or str(getattr(value, "__module__", ""))
        package = module.partition(".")[0]
        if package == "popcorn":
            return not module.startswith(("popcorn.kernels.", "popcorn.backends."))
        if package in self._own_packages or package == "__main__":
            return False
        path = getattr(sys.modules.get(module), "__file__", None) or ""
        installed = "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)
        return installed or package in sys.stdlib_module_names or package in ("torch", "triton")


def _is_popcorns(value: object) -> bool:
    """An op, or code from the kernels or the backends."""
    home = str(value.__module__) if isinstance(value, type | types.FunctionType) else ""
    return home.startswith(("popcorn.kernels.", "popcorn.backends.")) or (
        home.startswith("popcorn.") and getattr(value, "__name__", "") == "Op"
    )


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_class_member(name: str, member: object) -> bool:
    """Leaves out what Python, dataclasses and autograd add to a class, which differs between their versions."""
    if isinstance(member, types.FunctionType):
        generated = inspect.unwrap(member).__code__.co_filename == "<string>" or member.__module__ == "dataclasses"
        return not generated
    if name.startswith("__"):
        return False
    return not name.startswith("_") or isinstance(member, (staticmethod, classmethod, *PLAIN))


def _follow(value: Any, attributes: tuple[str, ...]) -> Any:
    for name in attributes:
        if not isinstance(value, types.ModuleType) or value.__name__.partition(".")[0] in ("torch", "triton"):
            break
        value = vars(value).get(name)
    return value


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _bytecode(code: types.CodeType) -> Iterator[Any]:
    """For code with no source file. It changes with the Python version, which only costs a new measurement."""
    yield from (code.co_code, code.co_names)
    for constant in code.co_consts:
        yield from _bytecode(constant) if isinstance(constant, types.CodeType) else (constant,)


@functools.lru_cache(maxsize=32)
def _functions_by_line(source: str) -> dict[int, list[ast.AST]]:
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
        elif isinstance(node, ast.FunctionDef):
            kept = copy.copy(node)
            kept.decorator_list = [d for d in node.decorator_list if "register" not in ast.unparse(d).partition("(")[0]]
            found.setdefault(min([node.lineno, *(d.lineno for d in node.decorator_list)]), []).append(kept)
    return found


def _definitions(code: types.CodeType, namespace: dict[str, Any]) -> list[ast.AST]:
    linecache.checkcache(code.co_filename)
    try:
        on_line = _functions_by_line("".join(linecache.getlines(code.co_filename, namespace)))
    except SyntaxError:
        return []
    nodes = [node for node in on_line.get(code.co_firstlineno, []) if getattr(node, "name", "<lambda>") == code.co_name]
    # Two lambdas on one line cannot be told apart by their source.
    return nodes if len(nodes) == 1 else []
