"""What `popcorn new` writes, and which names it refuses."""

import argparse
import builtins
import keyword
import os
import re
from collections.abc import Collection
from pathlib import Path
from string import Template
from typing import NamedTuple

from popcorn.bench.lookup import unknown
from popcorn.bench.scaffold import build_files, checkout
from popcorn.bench.terminal import CommandError, Exit, say
from popcorn.evidence.record import REFERENCE

_TEMPLATES = Path(__file__).parent / "templates"
_KERNELS = "kernels/popcorn/kernels"
# Up to this length, no line of a template needs wrapping.
_LONGEST = 40
# What an op's file and `popcorn.kernels` import.
_IMPORTED = ("widened", "register_kernel", "built_in_modules")
# The other environments under .envs, and the target that holds a backend's tests.
_BUILD_NAMES = ("core", "tests", "tools", "bazelrc", "test")
_MATRIX = "Update the support matrix: python dev.py popcorn matrix --write ."


class NewFiles(NamedTuple):
    """`created` and `edited` map paths in the checkout to their text."""

    created: dict[str, str]
    edited: dict[str, str]
    next_steps: list[str]


def run(args: argparse.Namespace) -> Exit:
    root = checkout.find(args.checkout)
    new = _op(root, args.name, args.family) if args.kind == "op" else _backend(root, args.name)
    checkout.change(root, new.created, new.edited)
    files = [*(f"  wrote  {name}" for name in new.created), *(f"  edited {name}" for name in new.edited)]
    steps = [f"  {number}. {step}" for number, step in enumerate(new.next_steps, 1)]
    say("\n".join([f"In {root}:", *files, "It works as it stands. Next:", *steps, "CONTRIBUTING.md has the details."]))
    return Exit.OK


def _check_name(name: str, reserved: Collection[str]) -> None:
    if not re.fullmatch(rf"[a-z][a-z0-9_]{{1,{_LONGEST - 1}}}", name):
        raise CommandError(f"a name is 2 to {_LONGEST} of a-z, 0-9 and _, and starts with a letter: got {name!r}")
    if keyword.iskeyword(name) or hasattr(builtins, name):
        raise CommandError(f"{name!r} is a keyword or a built-in of Python: choose another name")
    if name == REFERENCE or name in reserved:
        raise CommandError(f"{name!r} is reserved: choose another name")


def _filled(template: str, name: str) -> str:
    return Template((_TEMPLATES / f"{template}.template").read_text(encoding="utf-8")).substitute(name=name)


def _op(root: Path, name: str, family: str) -> NewFiles:
    _check_name(name, _IMPORTED)
    if re.fullmatch(r"test_.*|.*_test|conftest", name):
        raise CommandError(f"pytest would take {name}.py for a file of its own: choose another name")
    families = sorted(file.parent.name for file in (root / _KERNELS).glob("[!_]*/__init__.py"))
    family = "activation" if family == "other" else family  # The released default.
    if family not in families:
        raise unknown("family", family, families)
    if name in families:
        raise CommandError(f"{name!r} is a family of ops: choose another name")
    if twin := next((root / _KERNELS).glob(f"*/{name}.py"), None):
        raise CommandError(f"the op {name!r} already exists, in {twin.relative_to(root)}")
    source, test = f"{_KERNELS}/{family}/{name}.py", f"kernels/tests/test_{name}.py"
    steps = [
        f"Put your reference and its declaration in {source}.",
        f"Compare it with something independent in {test}.",
        f"Test it: python dev.py nox -s test -- //kernels:test_{name} //kernels:test_declarations",
        _MATRIX,
    ]
    return NewFiles({source: _filled("op.py", name), test: _filled("test_op.py", name)}, {}, steps)


def _backend(root: Path, name: str) -> NewFiles:
    _check_name(name, _BUILD_NAMES)
    folder = f"backends/{name}"
    if os.path.lexists(root / folder):
        raise CommandError(f"the backend {name!r} already exists, in {folder}")
    package = f"{folder}/popcorn/backends/{name}"
    created = {
        f"{folder}/BUILD.bazel": _filled("BUILD.bazel", name),
        f"{folder}/requirements.in": _filled("requirements.in", name),
        # The example's library is one of core's, so core's pins are its lock.
        f"{folder}/requirements.txt": (root / "core" / "requirements.txt").read_text(encoding="utf-8"),
        f"{package}/__init__.py": _filled("manifest.py", name),
        f"{package}/activation.py": _filled("adapter.py", name),
        f"{package}/py.typed": "",
        f"{folder}/tests/test_adapters.py": _filled("test_backend.py", name),
    }
    steps = [
        f"Name your library in {folder}/requirements.in, then pin it: python dev.py nox -s lock",
        "In pyproject.toml, give it an extra; and if it has no types, add it to mypy's overrides.",
        f"Put its manifest and your adapters in {package}/, in place of the NumPy example.",
        f"Test it: python dev.py nox -s test -- //{folder}:test",
        f"Measure it: python dev.py nox -s bench-{name}",
        _MATRIX,
    ]
    return NewFiles(created, build_files.with_backend(root, name), steps)
