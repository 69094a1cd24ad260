"""Every op by name. A built-in op is one file, `popcorn/kernels/<family>/<op>.py`, imported when first asked for."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator, Mapping
from typing import Any

from popcorn.declare.messages import unknown_name
from popcorn.errors import UnknownOpError
from popcorn.implementations.definition import OpDefinition

_PACKAGE = "popcorn.kernels"
# Each is the object that users call. The layers before `call` read only its `definition`.
loaded: dict[str, Any] = {}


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


class _Catalog(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise UnknownOpError(name, unknown_op(name))
        if name in built_in_modules():
            importlib.import_module(built_in_modules()[name])
        return loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in built_in_modules() or name in loaded

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*built_in_modules(), *loaded}))

    def __len__(self) -> int:
        return len({*built_in_modules(), *loaded})

    def __repr__(self) -> str:
        return f"<popcorn ops: {', '.join(self)}>"


CATALOG = _Catalog()


def unknown_op(name: object) -> str:
    return unknown_name("op", name, CATALOG, "; an op of your own must be imported first")


def find(name: str, module: str) -> Any:
    """How a pickled op comes back. Pickles name this function."""
    if name not in CATALOG:
        importlib.import_module(module)
    return CATALOG[name]


def definition_of(name: str) -> OpDefinition:
    definition: OpDefinition = CATALOG[name].definition
    return definition
