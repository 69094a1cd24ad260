"""Fingerprints an adapter from its source alone, so that its library stays unimported.

It covers the top-level definitions that the adapter reaches, by what they hold and not by their names or files.
"""

import ast
import contextlib
import copy
import functools
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from popcorn.evidence.fingerprints.contents import file_digest
from popcorn.evidence.fingerprints.messages import last_name, spelling
from popcorn.evidence.fingerprints.syntax import Canonical, Digest, Reference, Use, core_name, imported
from popcorn.evidence.garbage import collection_paused

Dotted = tuple[str, ...]

# The code that adapters compute with. The rest of core calls them, and counts by name.
FOLLOWED = ("popcorn.backends.", "popcorn.kernels.", "popcorn.declare.shapes.", "popcorn.torch_private.")
ROOT = ("popcorn",)
_NEVER_RUN = ("TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'")
_FILLED_ELSEWHERE = re.compile(r"\{\}|\[\]|(\w+\.)?(dict|list|set|OrderedDict)\(\)|(\w+\.)?defaultdict\(.*")
_canonical = functools.cache(Canonical)


class Module:
    """`effects` are the statements that do more than define a new name. They count for all that the module defines."""

    def __init__(self, tree: ast.Module, package: Dotted) -> None:
        self.package = package
        self.definitions: dict[str, ast.AST] = {}
        self.imports: dict[str, Dotted] = {}
        self.stars: list[Dotted] = []
        self.effects: list[ast.stmt] = []
        self.effects_before: dict[str, int] = {}
        for statement in tree.body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement)
            elif (defined := _defined(statement)) and not any(map(self.binds, defined)):
                self.definitions |= defined
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    self.effects_before |= dict.fromkeys(defined, len(self.effects))
                elif any(_registers(decorator) for node in defined.values() for decorator in _decorators(node)):
                    self.effects.append(statement)
            elif not _is_idle(statement):
                self.effects.append(statement)

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        for name, source in imported(statement):
            target = self.absolute(source)
            if name == "*":
                self.stars.append(target[:-1])
            elif name in self.definitions or self.imports.setdefault(name, target) != target:
                self.effects.append(statement)

    def absolute(self, source: Reference) -> Dotted:
        return (*self.package[: len(self.package) + 1 - source.level], *source.path) if source.level else source.path

    def binds(self, name: str) -> bool:
        return name in self.definitions or name in self.imports

    @functools.cached_property
    def changed(self) -> set[str]:
        return {name for effect in self.effects for name in _canonical(effect).assigned}


def _defined(statement: ast.stmt) -> dict[str, ast.AST]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        # An op's declaration is in its reference's fingerprint.
        kept = copy.copy(statement)
        declares = ("register_kernel", "popcorn.register_kernel")
        kept.decorator_list = [each for each in statement.decorator_list if spelling(each) not in declares]
        return {statement.name: kept}
    if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name) and statement.value:
        hinted = last_name(statement.annotation) == "constexpr"
        return {statement.target.id: ast.Tuple([statement.annotation, statement.value]) if hinted else statement.value}
    if not isinstance(statement, ast.Assign) or len(statement.targets) > 1:
        return {}
    names, values = statement.targets, [statement.value]
    if isinstance(names[0], ast.Tuple) and isinstance(values[0], ast.Tuple):
        names, values = names[0].elts, values[0].elts
    plain = all(isinstance(name, ast.Name) for name in names) and not any(isinstance(v, ast.Starred) for v in values)
    return dict(zip(map(spelling, names), values, strict=False)) if plain else {}


def _decorators(node: ast.AST) -> list[ast.expr]:
    return getattr(node, "decorator_list", [])


def _registers(decorator: ast.expr) -> bool:
    return "register" in spelling(decorator) or last_name(decorator) == "impl"


def _is_idle(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return not statement.orelse and ast.unparse(statement.test) in _NEVER_RUN
    return isinstance(statement, ast.Expr) and not _canonical(statement).text


@functools.cache
def folders_of(name: Dotted, root: Dotted) -> list[str]:
    """`root` is a package at or above it that may be imported."""
    if len(name) <= len(root):
        return list(importlib.import_module(".".join(root)).__path__) if name == root else []
    return list(filter(os.path.isdir, (f"{folder}/{name[-1]}" for folder in folders_of(name[:-1], root))))


@functools.cache
def source_of(name: Dotted, root: Dotted) -> tuple[bytes, Dotted] | None:
    """With the package where its relative imports start."""
    packages = [(f"{folder}/__init__.py", name) for folder in folders_of(name, root)]
    for path, package in packages + [(f"{folder}/{name[-1]}.py", name[:-1]) for folder in folders_of(name[:-1], root)]:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(), package
    return None


@functools.cache
def _parsed(source: bytes, package: Dotted, name: Dotted) -> Module | None:
    try:
        return Module(ast.parse(source), package)
    except (SyntaxError, ValueError):
        # It cannot be imported either, which is reported if it is ever chosen.
        return None


class StaticFingerprint(NamedTuple):
    """`by_name` says that all the code which counts was reached by its own name. `sources` are Popcorn's modules that
    were looked for.
    """

    value: str
    by_name: bool
    sources: Iterable[Dotted]


class Walk:
    """Numbers each definition as it is first reached, so that where and under what name it stands is of no account.

    Where a plug-in's code cannot be followed, all its package's files count.
    """

    def __init__(self, plug_in: str | None = None) -> None:
        self._plug_in = tuple(plug_in.split(".")) if plug_in else None
        self._sources: set[Dotted] = set()
        self._digest = Digest()
        self._numbers: dict[tuple[Module, str], int] = {}
        self._pending: list[tuple[Module, str]] = []
        self._lost = False

    def find(self, name: Dotted) -> Module | None:
        if self._plug_in and name[: len(self._plug_in)] == self._plug_in:
            source = source_of(name, self._plug_in)
        elif f"{'.'.join(name)}.".startswith(FOLLOWED):
            self._sources.add(name)
            source = source_of(name, ROOT)
        else:
            return None
        return _parsed(*source, name) if source else None

    def add(self, dotted: str, key: str | None = None) -> None:
        """With a `key`, only that entry of a dict, if the source shows which it is."""
        module, path = self._locate(tuple(dotted.split(".")))
        table = module.definitions.get(path[0]) if module and path and key else None
        if module and isinstance(table, ast.Dict) and all(isinstance(each, ast.Constant) for each in table.keys):
            self._effects(module)
            for each, entry in zip(table.keys, table.values, strict=True):
                if getattr(each, "value", None) == key:
                    self._code(module, entry)
        else:
            self._mention(module, path, Use.BY_KEYWORD)

    def result(self) -> StaticFingerprint:
        for module, name in self._pending:
            self._digest.parts.append("definition")
            self._define(module, name)
        lost = self._lost or "modules" in self._digest.reads
        if lost and self._plug_in:
            self._digest.parts += _package_files(self._plug_in)
        effects = (effect for module, name in self._pending if not name for effect in module.effects)
        unnamed = lost or any(name == "*" for _, name in self._pending) or any(map(_decorators, effects))
        return StaticFingerprint(self._digest.value(), not unnamed, sorted(self._sources))

    def _locate(self, path: Dotted, module: Module | None = None) -> tuple[Module | None, Dotted]:
        """The module that defines it, behind any imports, and the rest of the path."""
        passed = set()
        while True:
            if module is None:
                found = ((self.find(path[:end]), path[end:]) for end in range(len(path), 0, -1))
                module, path = next(((each, rest) for each, rest in found if each), (None, path))
            if module is None or not path or path[0] not in module.imports or path[0] in module.changed:
                return module, path
            # They lead in a circle where a package imports a module that has no source.
            if (module, path[0]) in passed:
                self._lost = True
                return None, path
            passed.add((module, path[0]))
            self._effects(module)
            path = (*module.imports[path[0]], *path[1:])
            module = None

    def _mention(self, module: Module | None, path: Dotted, use: Use) -> None:
        parts = self._digest.parts
        if module is None:
            parts.append(core_name(path) if path[0] == "popcorn" else ".".join(path))
            self._lost |= path[:2] == ("torch", "ops") and path[2:3] != ("aten",)
            self._lost |= self._plug_in is not None and path[: len(self._plug_in)] == self._plug_in
            return
        parts.append(".".join((self._number(module, path[0] if path else "*"), *path[1:])))
        if path and isinstance(node := module.definitions.get(path[0]), ast.FunctionDef | ast.ClassDef):
            self._digest.add_use(use, node.name, _canonical(node).parameters)

    def _number(self, module: Module, name: str) -> str:
        if (module, name) not in self._numbers:
            self._numbers[module, name] = len(self._numbers)
            self._pending.append((module, name))
        return f"#{self._numbers[module, name]}"

    def _effects(self, module: Module) -> None:
        if module.effects:
            self._number(module, "")

    def _define(self, module: Module, name: str) -> None:
        """The name "*" stands for the whole module, and "" for its effects."""
        self._effects(module)
        if name == "*":
            for each in sorted({*module.definitions, *module.imports, *module.changed}):
                self._digest.parts.append(each)
                self._mention(*self._locate((each,), module), Use.AS_VALUE)
        elif not name:
            for effect in module.effects:
                self._code(module, effect)
        elif node := module.definitions.get(name):
            self._digest.parts.append(str(module.effects_before.get(name, 0)))
            self._code(module, node)
            self._lost |= bool(self._plug_in and isinstance(node, ast.expr) and _is_empty(node))
        elif name in module.imports:
            self._mention(*self._locate(module.imports[name]), Use.AS_VALUE)
        elif name not in module.changed:
            self._digest.parts.append(name)
            self._lost |= not module.stars and module.package[0] != "popcorn"
        for star in module.stars if name else ():
            source = self.find(star)
            if source is None or source.stars or name == "*" or source.binds(name) or name in source.changed:
                self._mention(*self._locate(star if name == "*" else (*star, name)), Use.AS_VALUE)

    def _code(self, module: Module, node: ast.AST) -> None:
        code = _canonical(node)
        self._digest.add_code(code)
        self._lost |= bool(code.files)
        if "globals" in code.reads:
            self._mention(module, (), Use.AS_VALUE)
        for reference in code.references:
            head = reference.path[0]
            if reference.level is not None:
                self._mention(*self._locate(module.absolute(reference)), reference.use)
            elif module.binds(head) or head in module.changed or module.stars:
                self._mention(*self._locate(reference.path, module), reference.use)
            else:
                self._digest.parts.append(".".join(reference.path))
                self._lost |= head == "__file__"


def _is_empty(node: ast.expr) -> bool:
    return _FILLED_ELSEWHERE.fullmatch(ast.unparse(node)) is not None


def _package_files(package: Dotted) -> Iterator[str]:
    for folder in map(Path, folders_of(package, package)):
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                yield f"{path.relative_to(folder)} {file_digest(path)}"


# Syntax trees are many small objects, which would set off a collection of all that torch has allocated.
@collection_paused()
def adapter_fingerprint(entry: str, splits: str | None, op: str, plug_in: str | None = None) -> StaticFingerprint:
    """`entry` and `splits` are dotted names, and `plug_in` that of their package if it is not one of Popcorn's."""
    walk = Walk(plug_in)
    walk.add(entry)
    if splits:
        walk.add(splits, key=op)
    return walk.result()
