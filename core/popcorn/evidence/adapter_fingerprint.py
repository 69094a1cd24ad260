"""Fingerprints an adapter from its source alone, so that its library stays unimported.

It covers the top-level statements that the entry reaches, across the modules of backends and kernels.
"""

import ast
import functools
import importlib
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from popcorn.evidence.garbage import collection_paused
from popcorn.evidence.syntax import Canonical, digest

PROJECT_PACKAGES = ("popcorn.backends.", "popcorn.kernels.")

Symbol = tuple[str, tuple[str, ...]]


class _Module:
    def __init__(self, path: Path) -> None:
        self.definitions: dict[str, list[ast.stmt]] = defaultdict(list)
        self.imported: dict[str, str] = {}
        self.effects: list[ast.stmt] = []
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self.imported |= dict(_bindings(statement))
            elif names := _defined_names(statement):
                for name in names:
                    self.definitions[name].append(statement)
            elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
                self.effects.append(statement)


def _defined_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
        return [statement.target.id]
    if isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets):
        return [target.id for target in statement.targets if isinstance(target, ast.Name)]
    return []


def _bindings(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, str]]:
    for alias in statement.names:
        if isinstance(statement, ast.ImportFrom):
            yield alias.asname or alias.name, f"{statement.module}.{alias.name}"
        else:
            top = alias.name.partition(".")[0]
            yield alias.asname or top, alias.name if alias.asname else top


@functools.cache
def _module(name: str) -> _Module | None:
    if not name.startswith(PROJECT_PACKAGES):
        return None
    top, group, *rest = name.split(".")
    for folder in _folders_with(f"{top}.{group}", rest[0]):
        base = os.path.join(folder, *rest)
        for path in (f"{base}.py", os.path.join(base, "__init__.py")):
            if os.path.isfile(path):
                return _Module(Path(path))
    return None


@functools.cache
def _folders_with(package: str, child: str) -> list[str]:
    folders = importlib.import_module(package).__path__
    return [folder for folder in folders if not {child, f"{child}.py"}.isdisjoint(os.listdir(folder))]


def _locate(dotted: str) -> Symbol | None:
    parts = dotted.split(".")
    for split in range(len(parts), 2, -1):
        if _module(name := ".".join(parts[:split])) is not None:
            return name, tuple(parts[split:])
    return None


_canonical = functools.cache(Canonical)


# Syntax trees are many small objects, which would set off a collection of all that torch has allocated.
@collection_paused()
def adapter_fingerprint(entry: str) -> str:
    """`entry` is the dotted name of a function."""
    parts: set[str] = set()
    seen: set[tuple[str, str]] = set()
    pending = [entry]
    while pending:
        dotted = pending.pop()
        if (symbol := _locate(dotted)) is None:
            parts.add(dotted)
            continue
        module_name, path = symbol
        module = _module(module_name)
        assert module is not None
        if not path:
            pending += [f"{module_name}.{name}" for name in module.definitions]
        elif path[0] in module.imported:
            pending.append(".".join((module.imported[path[0]], *path[1:])))
        elif (module_name, path[0]) not in seen:
            seen.add((module_name, path[0]))
            for statement in (*module.definitions.get(path[0], ()), *module.effects):
                code = _canonical(statement)
                parts.add(code.text)
                inner = {name: target for node in code.imports for name, target in _bindings(node)}
                for head, *tail in code.names:
                    if head in inner or head in module.imported or head in module.definitions:
                        pending.append(".".join((inner.get(head, f"{module_name}.{head}"), *tail)))
    return digest(sorted(parts))
