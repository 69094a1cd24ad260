"""Imports the modules that register a user's ops and implementations."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from popcorn.errors import ArgumentError


def import_modules(names: Sequence[str]) -> None:
    """Each is a module's name, looked up in the working directory too, or the path of a Python file."""
    if names and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for name in names:
        if name.endswith(".py") and not Path(name).is_file():
            raise ArgumentError(f"--import {name}: no such file")
        try:
            _import_file(Path(name).resolve()) if name.endswith(".py") else importlib.import_module(name)
        except Exception as error:
            raise ArgumentError(f"--import {name}: {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> None:
    sys.path.append(str(path.parent))
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is not None and found.origin == str(path):
        importlib.import_module(path.stem)
        return
    # Its name is taken, or is no identifier.
    spec = importlib.util.spec_from_file_location(f"_imported_{len(sys.modules)}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
