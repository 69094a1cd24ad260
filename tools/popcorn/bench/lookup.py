"""Turns what a user typed into ops, backends and devices."""

import difflib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from popcorn import KERNELS, Op
from popcorn.bench.terminal import CommandError, Exit
from popcorn.evidence.environment import default_device, resolve_device


def import_modules(names: Sequence[str]) -> None:
    """Each is a module's name, looked up in the working directory too, or the path of a Python file."""
    if names and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for name in names:
        if name.endswith(".py") and not Path(name).is_file():
            raise CommandError(f"--import {name}: no such file")
        try:
            _import_file(Path(name).resolve()) if name.endswith(".py") else importlib.import_module(name)
        except Exception as error:
            raise CommandError(f"--import {name}: {type(error).__name__}: {error}") from error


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


def split_names(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.strip() for word in words for name in word.split(",") if name.strip()))


def unknown(what: str, name: str, known: Iterable[str]) -> CommandError:
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
    return CommandError(f"unknown {what} {name!r}: {hint}")


def ops_named(words: Sequence[str]) -> list[Op]:
    names = split_names(words) or list(KERNELS)
    for name in names:
        if name not in KERNELS:
            raise unknown("op", name, KERNELS)
    return [KERNELS[name] for name in names]


def device_named(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise CommandError(f"--device {name}: expected cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise CommandError(f"--device {name}: this machine has {count or 'no'} CUDA GPU", Exit.CANNOT_RUN)
    return resolve_device(device)
