"""Edits copies of the kernels and the backends, and fingerprints every op and implementation in each."""

import ast
import itertools
import json
import multiprocessing
import shutil
import sys
from pathlib import Path

import popcorn

PACKAGES = ("kernels", "backends")


def copy_tree(folder):
    for portion, package in itertools.product(popcorn.__path__, PACKAGES):
        if (source := Path(portion, package)).is_dir():
            shutil.copytree(source, folder / package, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    return folder


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text, f"{path.name} no longer has {old!r}"
    path.write_text(text.replace(old, new))


def rewrite(folder, *changes):
    """A change edits each module's tree in place. Comments and layout are lost."""
    for path in folder.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for change in changes:
            change(tree)
        path.write_text(ast.unparse(tree))


def _fingerprints(folder):
    others = [portion for portion in popcorn.__path__ if not any(Path(portion, each).is_dir() for each in PACKAGES)]
    popcorn.__path__[:] = [folder, *others]
    found = {}
    for op in popcorn.KERNELS.values():
        assert op.reference.__code__.co_filename.startswith(folder)
        for name, impl in op.definition.implementations.items():
            found[f"{op.name} {name}"] = impl.fingerprint or op.definition.reference_fingerprint
    return found


if __name__ == "__main__":
    # A fork for each copy, so that torch is imported once.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(_fingerprints, sys.argv[1:], chunksize=1)))
