"""Digests of what has no source to follow: files, tensors and installed libraries."""

import functools
import hashlib
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

import torch

# Their versions are part of each record's environment, or change no result.
_UNVERSIONED = ("torch", "triton", "numpy", "jaxtyping", "typing_extensions", "popcorn")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def file_digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensor_digest(tensor: torch.Tensor) -> str:
    values = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()


def _location(package: str) -> str:
    """Found without importing it. Empty if it has none."""
    try:
        spec = getattr(sys.modules.get(package), "__spec__", None) or importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return ""
    return (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else ""


def is_installed(package: str) -> bool:
    if package in _UNVERSIONED:
        return True
    path = _location(package)
    if package in sys.stdlib_module_names:
        return not os.path.isabs(path) or path.startswith((_STANDARD_LIBRARY, sys.base_exec_prefix))
    return "site-packages" in path or "dist-packages" in path


@functools.cache
def library_digest(package: str) -> str:
    """The checksums that its installer listed, which change with an upgrade or a rebuild."""
    if package in _UNVERSIONED or package in sys.stdlib_module_names:
        return ""
    folder = next((each for each in Path(_location(package)).parents if each.name.endswith("-packages")), None)
    records = sorted(folder.glob("*.dist-info/RECORD")) if folder else []
    lines = (line for record in records for line in record.read_bytes().splitlines())
    own = [line for line in lines if line.startswith((f"{package}/".encode(), f"{package}.".encode()))]
    return hashlib.sha256(b"".join(sorted(line for line in own if b".pyc," not in line))).hexdigest()
