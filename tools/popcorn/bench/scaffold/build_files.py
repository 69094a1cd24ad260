"""The build files that name every backend, and how to add one to each."""

import re
from pathlib import Path

from popcorn.bench.terminal import CommandError

# A file's run of items, one item of it, and a new backend's item.
_LISTINGS = {
    "MODULE.bazel": (r'for backend in \[\r?\n((?: +"\w+",\r?\n)+)', r".*\n", '        "{name}",{newline}'),
    "tests/BUILD.bazel": (r'((?: +"//backends/\w+",\r?\n)+)', r".*\n", '    "//backends/{name}",{newline}'),
    "pyproject.toml": (r'mypy_path = "[^"]*?((?::backends/\w+)+)', r":[^:]+", ":backends/{name}"),
}


def with_backend(root: Path, name: str) -> dict[str, str]:
    """The new text of each file that lacks it."""
    edited = {}
    for file, (run, item, form) in _LISTINGS.items():
        text = (root / file).read_bytes().decode()
        if not (found := re.search(run, text)):
            raise CommandError(f"{file} does not list the backends in the usual way, so nothing was written")
        items = re.findall(item, found[1])
        new = form.format(name=name, newline="\r\n" if "\r\n" in found[1] else "\n")
        if new not in items:
            edited[file] = text[: found.start(1)] + "".join(sorted([*items, new])) + text[found.end(1) :]
    return edited
