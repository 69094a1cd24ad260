"""Fingerprints an adapter from its source alone, so that its library stays unimported.

It covers the top-level statements that the entry reaches, across the modules of backends and kernels, and of the
plug-in's package that it belongs to.
"""

import ast
import functools
import importlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from popcorn.evidence.fingerprints.released.syntax import Canonical, digest
from popcorn.evidence.garbage import collection_paused

PROJECT_PACKAGES = ("popcorn.backends.", "popcorn.kernels.")


class _Module:
    """`package` is where its relative imports start."""

    def __init__(self, path: Path, package: str = "") -> None:
        self.package = package
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imported: dict[str, str] = {}
        self.effects: list[ast.stmt] = []
        # A star import, or one under an `if` or a `try`, may or may not be what binds a name.
        self._uncertain: list[tuple[str, str]] = []
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                bindings = list(_bindings(statement, package))
                self.imported |= dict(bindings)
                self._uncertain += [(name, target) for name, target in bindings if name == "*"]
            elif names := _defined_names(statement):
                for name in names:
                    self.definitions[name].append(statement)
            elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                self.effects.append(statement)
                self._uncertain += [each for node in _canonical(statement).imports for each in _bindings(node, package)]

    def possible_sources(self, name: str) -> list[str]:
        return [target.replace("*", name) for bound, target in self._uncertain if bound in (name, "*")]

    def may_bind(self, name: str) -> bool:
        return name in self.imported or name in self.definitions or bool(self.possible_sources(name))


Finder = Callable[[str], _Module | None]


def _defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return [statement.target.id]
    if isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets):
        return [target.id for target in statement.targets if isinstance(target, ast.Name)]
    return []


def _bindings(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, str]]:
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            start = [package.rsplit(".", statement.level - 1)[0]] if statement.level else []
            yield alias.asname or alias.name, ".".join(filter(None, (*start, statement.module, alias.name)))
        else:
            top = alias.name.partition(".")[0]
            yield alias.asname or top, alias.name if alias.asname else top


def _read(name: str, folders: Iterable[str], steps: list[str]) -> _Module | None:
    for folder in folders:
        base = os.path.join(folder, *steps)
        if os.path.isfile(path := os.path.join(base, "__init__.py")):
            return _Module(Path(path), name)
        if steps and os.path.isfile(path := f"{base}.py"):
            return _Module(Path(path), name.rpartition(".")[0])
    return None


@functools.cache
def _module(name: str) -> _Module | None:
    if not name.startswith(PROJECT_PACKAGES):
        return None
    top, group, *rest = name.split(".")
    return _read(name, _folders_with(f"{top}.{group}", rest[0]), rest)


@functools.cache
def _folders_with(package: str, child: str) -> list[str]:
    folders = importlib.import_module(package).__path__
    return [folder for folder in folders if not {child, f"{child}.py"}.isdisjoint(os.listdir(folder))]


@functools.cache
def _module_with(plug_in: str, name: str) -> _Module | None:
    if not f"{name}.".startswith(f"{plug_in}."):
        return _module(name)
    try:
        return _read(name, importlib.import_module(plug_in).__path__, name.removeprefix(plug_in).split(".")[1:])
    except (SyntaxError, ValueError, OSError):
        # It cannot be imported either, which is reported if it is ever chosen.
        return None


def _locate(dotted: str, find: Finder) -> tuple[str, _Module, list[str]] | None:
    parts = dotted.split(".")
    for split in range(len(parts), 0, -1):
        if (module := find(name := ".".join(parts[:split]))) is not None:
            return name, module, parts[split:]
    return None


def _followed(dotted: str, find: Finder) -> str:
    """The name behind the imports. They lead in a circle where a package imports a module that has no source."""
    passed = set()
    while found := _locate(dotted, find):
        module_name, module, path = found
        if not path or path[0] not in module.imported or (module_name, path[0]) in passed:
            break
        passed.add((module_name, path[0]))
        dotted = ".".join((module.imported[path[0]], *path[1:]))
    return dotted


_canonical = functools.cache(Canonical)


# Syntax trees are many small objects, which would set off a collection of all that torch has allocated.
@collection_paused()
def adapter_fingerprint(entry: str, plug_in: str) -> tuple[str, bool]:
    """The value, and whether it covers any of Popcorn's own code."""
    find: Finder = functools.partial(_module_with, plug_in)
    parts: set[str] = set()
    seen: set[tuple[str, str]] = set()
    pending = [entry]
    while pending:
        dotted = _followed(pending.pop(), find)
        if (found := _locate(dotted, find)) is None:
            parts.add(dotted)
            continue
        module_name, module, path = found
        if not path:
            pending += [f"{module_name}.{name}" for name in module.definitions]
        elif (module_name, path[0]) not in seen:
            seen.add((module_name, path[0]))
            pending += module.possible_sources(path[0])
            for statement in (*module.definitions.get(path[0], ()), *module.effects):
                code = _canonical(statement)
                parts.add(code.text)
                inner = {name: target for node in code.imports for name, target in _bindings(node, module.package)}
                for head, *tail in code.names:
                    if head in inner or module.may_bind(head):
                        pending.append(".".join((inner.get(head, f"{module_name}.{head}"), *tail)))
    return digest(sorted(parts)), any(module.startswith(PROJECT_PACKAGES) for module, _ in seen)
