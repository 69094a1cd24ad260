"""Loads the implementations that the loop compares. Two versions of one file can live in one process."""

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from popcorn import DeclarationError, Op
from popcorn.bench.loop.sources import RESERVED
from popcorn.call.chooser import Chooser
from popcorn.declare.case import Case
from popcorn.implementations.implementation import Implementation, Registered

DEFAULT_NAME = "loop"


class Saved(NamedTuple):
    """A copy of a candidate, and the folder that it was copied from."""

    label: str
    file: Path
    home: Path


class Contender(NamedTuple):
    """Its implementation may only be called inside `active()`."""

    label: str
    impl: Implementation
    active: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class _Modules:
    """A copy's modules, which are importable only during its turns.

    They keep their plain names, so that the fingerprint is the one that the user's own import will have.
    """

    def __init__(self, saved: Saved) -> None:
        folder = saved.file.parent
        self._names = ({path.name.removesuffix(".py") for path in folder.iterdir()} | {"_candidate"}) - RESERVED
        # With its home on the path, a file that the copy lacks would be taken from there unnoticed.
        self._path = [str(folder), *(entry for entry in sys.path if Path(entry).resolve() != saved.home)]
        self._own: dict[str, ModuleType] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        others, path, sys.path = self._swap(self._own), sys.path, self._path
        try:
            yield
        finally:
            self._own, self._path, sys.path = self._swap(others), sys.path, path

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        taken = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in self._names}
        sys.modules.update(modules)
        return taken


def load(op: Op, saved: Saved) -> Contender:
    modules, before, stem = _Modules(saved), op.definition.implementations, saved.file.stem
    name = stem if stem.isidentifier() and stem not in RESERVED else "_candidate"
    spec = importlib.util.spec_from_file_location(name, saved.file)
    assert spec is not None and spec.loader is not None
    with modules.active():
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            added = [impl for impl in op.definition.implementations.values() if before.get(impl.name) is not impl]
        finally:
            op.definition.implementations = before
        if len(added) > 1:
            raise DeclarationError(f"{saved.file.name} registers {len(added)} implementations of {op.name}, not one")
        impl = added[0] if added else Registered(op.spec, DEFAULT_NAME, _function(op, module, saved.file), (), ())
        # Settled before any call can fill a cache that it reads.
        assert impl.fingerprint
    return Contender(saved.label, impl, modules.active)


def _function(op: Op, module: ModuleType, file: Path) -> Callable[..., Any]:
    named: Callable[..., Any] | None = getattr(module, op.name, None)
    if callable(named) and not isinstance(named, Op):
        return named
    functions = [value for name, value in vars(module).items() if inspect.isfunction(value) and name[0] != "_"]
    if len(own := [each for each in functions if each.__module__ == module.__name__]) == 1:
        return own[0]
    wanted = f"{op.name}({', '.join(op.spec.signature.parameters)})"
    raise DeclarationError(f"{file.name} must define {wanted}, or use @{op.name}.register")


def incumbents(op: Op, cases: list[Case], device: torch.device, best: Saved | None) -> list[Contender]:
    """For each case, the best kept so far, or else what dispatch runs."""
    chooser = Chooser(op.definition)
    chosen = [op.definition.named(chooser.explain(case, device, None).backend) for case in cases]
    kept = load(op, best) if best else None
    return [
        kept if kept and not kept.impl.refusals(case, device) else Contender(impl.name, impl)
        for case, impl in zip(cases, chosen, strict=True)
    ]
