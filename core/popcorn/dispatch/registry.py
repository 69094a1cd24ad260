"""Every op by name. A built-in op is one file, `popcorn/kernels/<family>/<op>.py`, imported when first asked for."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from popcorn.declare.annotations import declare
from popcorn.dispatch.op import Op
from popcorn.errors import DeclarationError

_PACKAGE = "popcorn.kernels"
_loaded: dict[str, Op] = {}


@functools.cache
def built_in_modules() -> dict[str, str]:
    found = importlib.util.find_spec(_PACKAGE)
    modules: dict[str, str] = {}
    for folder in (found.submodule_search_locations if found else None) or ():
        for family in os.scandir(folder):
            if family.is_dir() and not family.name.startswith("_"):
                names = [name[:-3] for name in os.listdir(family) if name.endswith(".py") and not name.startswith("_")]
                modules |= {name: f"{_PACKAGE}.{family.name}.{name}" for name in names}
    return dict(sorted(modules.items()))


class _Kernels(Mapping[str, Op]):
    def __getitem__(self, name: str) -> Op:
        if name in built_in_modules():
            importlib.import_module(built_in_modules()[name])
        return _loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in built_in_modules() or name in _loaded

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*built_in_modules(), *_loaded}))

    def __len__(self) -> int:
        return len({*built_in_modules(), *_loaded})

    def __repr__(self) -> str:
        return f"<popcorn ops: {', '.join(self)}>"


KERNELS: Mapping[str, Op] = _Kernels()


def register_kernel(name: str | None = None, **declaration: Any) -> Callable[[Callable[..., Any]], Op]:
    """Turns a jaxtyping-annotated reference into an op. The keywords are those of `annotations.declare`."""
    if callable(name):
        raise DeclarationError("register_kernel needs its parentheses: write @popcorn.register_kernel()")

    def register(reference: Callable[..., Any]) -> Op:
        spec = declare(reference, name, **declaration)
        if built_in_modules().get(spec.name, reference.__module__) != reference.__module__:
            raise DeclarationError(
                f"{spec.name!r} is one of Popcorn's ops: choose another name, or add to it with {spec.name}.register"
            )
        _loaded[spec.name] = op = Op.create(spec)
        return op

    return register


def find(name: str, module: str) -> Op:
    """How a pickled op comes back. Pickles name this function, so it cannot move."""
    if name not in KERNELS:
        importlib.import_module(module)
    return KERNELS[name]
