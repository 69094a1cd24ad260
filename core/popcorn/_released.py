"""Import paths that have moved since a release. Programs, plug-ins and pickles name them; nothing in Popcorn does."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old module, and the modules that now hold what it held.
MODULES = {
    "dispatch": "",
    "dispatch.backends": "implementations.backends",
    "dispatch.boundary": "compile.boundary",
    "dispatch.explanation": "selection.explanation",
    "dispatch.frozen": "workload.frozen call.freezing",
    "dispatch.implementation": "implementations.implementation",
    "dispatch.ledger": "evidence.index evidence.findings",
    "dispatch.notices": "notices",
    "dispatch.objective": "selection.objective",
    "dispatch.op": "call.op",
    "dispatch.plugins": "implementations.plugins",
    "dispatch.recompute": "call.recompute",
    "dispatch.registry": "call.registry implementations.catalog",
    "dispatch.router": "call.router",
    "dispatch.scope": "call.scope",
    "dispatch.selection": "selection.candidates",
    "dispatch.settings": "call.settings",
    "dispatch.subject": "implementations.definition evidence.position",
    "dispatch.trace": "call.settings workload.trace",
    "dispatch.workload": "workload.items",
    "kernels.other": "",
}
NAMES = {
    "Aim": "Criteria",
    "Crossing": "GraphCall",
    "Evidence": "Finding",
    "Subject": "OpDefinition",
    "Trace": "TraceBlock",
    "_loaded": "loaded",
}


def _homes(name: str) -> list[str] | None:
    from popcorn.implementations.catalog import built_in_modules

    parent, _, child = name.rpartition(".")
    if parent == "popcorn.kernels.other" and child in built_in_modules():
        return [built_in_modules()[child]]
    homes = MODULES.get(name.removeprefix("popcorn.")) if name.startswith("popcorn.") else None
    return None if homes is None else [f"popcorn.{home}" for home in homes.split()]


class _Forwarder:
    """The last of Python's finders, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        homes = _homes(name) if name.startswith("popcorn.") else None
        return None if homes is None else ModuleSpec(name, self, loader_state=homes, is_package=not homes)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        homes: list[ModuleType] = [importlib.import_module(home) for home in module.__spec__.loader_state]

        def forward(name: str) -> Any:
            for home in homes:
                if (new := NAMES.get(name, name)) in vars(home):
                    return vars(home)[new]
            if _homes(child := f"{module.__name__}.{name}"):
                return importlib.import_module(child)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        module.__getattr__ = forward


sys.meta_path.append(_Forwarder())
