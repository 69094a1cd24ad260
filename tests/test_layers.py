"""Imports go one way, and a call imports little."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import popcorn

CORE = ["errors", "notices", "torch_private", "declare", "evidence", "measure", "implementations", "checks"]
CORE += ["selection", "workload", "compile", "call", "_released"]
ON_KERNELS = ["nn", "hf"]


def allowed(importer, imported):
    """Each is a module's name without "popcorn."."""
    mine, theirs = importer[0], imported[0] if imported else "call"
    if mine in CORE:
        return theirs in CORE[: CORE.index(mine) + 1]
    if mine == "backends" and theirs == "backends":
        return importer[1] == imported[1]
    if mine in ON_KERNELS:
        return theirs in (*CORE, "kernels", *ON_KERNELS[: ON_KERNELS.index(mine) + 1])
    return mine in ("bench", "__main__") or theirs in (*CORE, "kernels")


def sources():
    for folder in map(Path, popcorn.__path__):
        for path in (path for path in folder.rglob("*.py") if path != folder / "__init__.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            yield parts[: len(parts) - (parts[-1] == "__init__")], ast.parse(path.read_text())


def imports():
    """Every import counts, also one inside a function or for type checking only."""
    trees = dict(sources())
    for importer, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                owner = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, *parts in (f"{owner}{alias.name}".split(".") for alias in node.names):
                    if top == "popcorn":
                        yield importer, tuple(parts if tuple(parts) in trees else parts[:-1])


def test_no_module_imports_from_a_layer_above_it_or_from_another_backend():
    edges = list(imports())
    assert len(edges) > 200 and [edge for edge in edges if not allowed(*edge)] == []


def test_core_has_no_import_circle():
    graph = graphlib.TopologicalSorter()
    for importer, imported in imports():
        if importer[0] in CORE:
            graph.add(importer, imported)
    order = list(graph.static_order())
    assert order.index(("evidence", "admission")) < order.index(("call", "router"))


def test_one_module_of_core_holds_torchs_private_api():
    def private(tree):
        names = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        modules = (node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
        return any(re.match(r"torch(\.\w+)*\._[a-zA-Z]", name) for name in (*names, *modules))

    assert [name for name, tree in sources() if name[0] in CORE and private(tree)] == [("torch_private",)]


def test_a_call_loads_one_op_and_no_library():
    program = """
import sys, torch
before = set(sys.modules)
from popcorn.kernels import rms_norm
rms_norm(torch.ones(2, 8), torch.ones(8))
print(*set(sys.modules) - before)
"""
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    heavy = ("triton", "liger_kernel", "quack", "huggingface_hub", "pyarrow", "rich", "popcorn.bench", "torch._dynamo")
    assert [name for name in loaded if name.startswith(heavy)] == []
    assert [name for name in loaded if name.startswith("popcorn.kernels.") and name.count(".") > 2] == [
        "popcorn.kernels.norm.rms_norm"
    ]


@pytest.mark.parametrize(
    ("version", "error", "message"),
    [
        (None, popcorn.BackendUnavailableError, "not installed: pip install 'liger-kernel>="),
        ("0.5.0", popcorn.BackendVersionError, "needs liger-kernel>=0.8.6,<0.9, but 0.5.0 is installed"),
    ],
)
def test_a_missing_or_unsupported_library_is_skipped_unless_forced(version, error, message, monkeypatch):
    import torch

    monkeypatch.setattr("popcorn.implementations.backends.library_version", lambda names: version)
    assert popcorn.KERNELS["softmax"].available_backends() == ["torch"]
    with pytest.raises(error, match=message):
        popcorn.KERNELS["softmax"](torch.ones(2), backend="liger")
