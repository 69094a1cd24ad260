"""Finds a checkout, and changes it completely or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from popcorn.bench.terminal import CommandError

_LANDMARKS = ("MODULE.bazel", "pyproject.toml", "core/popcorn", "kernels/popcorn/kernels", "backends")


def find(given: Path | None) -> Path:
    start = (given or Path.cwd()).resolve()
    for folder in (start, *(() if given else start.parents)):
        if all((folder / landmark).exists() for landmark in _LANDMARKS):
            return folder
    missing = next(landmark for landmark in _LANDMARKS if not (start / landmark).exists())
    raise CommandError(f"{start} is not a checkout of Popcorn: it has no {missing}. Name one with --checkout DIR")


def change(root: Path, created: Mapping[str, str], edited: Mapping[str, str]) -> None:
    """Each maps a path in the checkout to its whole text."""
    if taken := [name for name in created if os.path.lexists(root / name)]:
        raise CommandError(f"{taken[0]} already exists: choose another name")
    with contextlib.ExitStack() as undo:
        for name, text in created.items():
            path = root / name
            for folder in (folder for folder in reversed(path.parents) if not folder.exists()):
                folder.mkdir()
                undo.callback(folder.rmdir)
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(text.encode())
        for name, text in edited.items():
            path = (root / name).resolve()
            before = path.read_bytes()
            _replace(path, text.encode())
            undo.callback(_replace, path, before)
        undo.pop_all()


def _replace(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        shutil.copymode(path, draft)
        draft.replace(path)
