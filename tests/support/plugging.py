"""Installs plug-ins into a folder, as pip would, for the length of a test."""

import contextlib
import importlib
import sys

import pytest

from popcorn.evidence.fingerprints import contents, static
from popcorn.evidence.fingerprints.released import static as released
from popcorn.implementations import backends


def install(folder, distribution, entry_points, files):
    """`entry_points` maps backends' names to packages, and `files` paths to their text."""
    lines = "".join(f"{name} = {package}\n" for name, package in entry_points.items())
    files = files | {
        f"{distribution}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n",
        f"{distribution}-1.0.dist-info/entry_points.txt": f"[popcorn.backends]\n{lines}",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    restart(folder)


def restart(folder):
    """Forgets what a new process would not know."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    importlib.invalidate_caches()
    fingerprints = (static.folders_of, static.source_of, contents.library_digest, released._module_with)
    for cached in (backends.plug_ins, backends.library_version, *fingerprints):
        cached.cache_clear()


@contextlib.contextmanager
def on_path(folder):
    with pytest.MonkeyPatch.context() as patch:
        folder.mkdir(exist_ok=True)
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            yield folder
        finally:
            restart(folder)
