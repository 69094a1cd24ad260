"""A candidate's files at one moment: its own, and those beside it that it imports or names."""

import ast
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from popcorn.evidence.files import write_atomically
from popcorn.evidence.fingerprints.released.syntax import Canonical, digest

# These are loaded before any candidate, so a file of the same name could never be imported.
RESERVED = frozenset({"popcorn", "torch", *sys.stdlib_module_names})
_NAMED_SUFFIXES = (".cu", ".cuh", ".c", ".cpp", ".h", ".hpp", ".ptx", ".json")
_UNPARSABLE = (SyntaxError, ValueError, RecursionError)


@dataclass(frozen=True)
class Sources:
    """`files` maps paths, relative to the folder of `entry`, to their contents."""

    entry: str
    files: dict[str, bytes]

    @staticmethod
    def read(file: Path, leave_out: Path | None = None) -> "Sources":
        def content(name: str) -> bytes | None:
            return None if (file.parent / name).resolve() == leave_out else _content(file.parent / name)

        return Sources.gather(file.name, content)

    @staticmethod
    def gather(entry: str, content: Callable[[str], bytes | None]) -> "Sources":
        files, pending = {}, [entry]
        while pending:
            name = pending.pop()
            if name not in files and (found := content(name)) is not None:
                files[name] = found
                pending += _mentioned(name, found)
        return Sources(entry, files)

    @property
    def code(self) -> str:
        """A digest that ignores comments, docstrings, layout and the entry's name."""
        named = {"" if name == self.entry else name: _meaning(name, content) for name, content in self.files.items()}
        return digest(part for pair in sorted(named.items()) for part in pair)

    def fault(self) -> str | None:
        """What can be seen to be wrong without running anything."""
        if self.entry not in self.files:
            return f"{self.entry} is gone"
        for name, content in self.files.items():
            try:
                if name.endswith(".py"):
                    ast.parse(content, name)
            except _UNPARSABLE as error:
                return f"{type(error).__name__}: {error}"
        return None

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            write_atomically(folder / name, content)

    def restore(self, folder: Path, saved: "Sources", refuge: Path) -> bool:
        """Puts these files back. Whatever that overwrites and `saved` lacks is first copied into `refuge`."""
        changed = False
        for name, content in self.files.items():
            target = (folder / name).resolve()
            if (present := _content(target)) == content:
                continue
            if present is not None and present != saved.files.get(name):
                write_atomically(refuge / name, present)
            draft = target.with_name(f".{target.name}.restored")
            write_atomically(draft, content)
            if present is not None:
                shutil.copymode(target, draft)
            draft.replace(target)
            changed = True
        return changed


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _tree(name: str, content: bytes) -> ast.AST | None:
    try:
        return ast.parse(content) if name.endswith(".py") else None
    except _UNPARSABLE:
        return None


def _meaning(name: str, content: bytes) -> str:
    return content.hex() if (tree := _tree(name, content)) is None else Canonical(tree).text


def _mentioned(name: str, content: bytes) -> Iterator[str]:
    """The paths that this file may refer to. Most do not exist."""
    folder = PurePosixPath(name).parent
    for node in ast.walk(_tree(name, content) or ast.Pass()):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_paths(alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            package = folder.parts[: max(0, len(folder.parts) + 1 - node.level)] if node.level else ()
            for alias in node.names:
                yield from _module_paths([*package, *(node.module.split(".") if node.module else ()), alias.name])
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _is_file_name(node.value):
            yield str(folder / node.value)


def _module_paths(parts: list[str]) -> Iterator[str]:
    for end in range(1, len(parts) + 1) if parts[0] not in RESERVED else ():
        yield "/".join(parts[:end]) + ".py"
        yield "/".join([*parts[:end], "__init__.py"])


def _is_file_name(text: str) -> bool:
    path = PurePosixPath(text)
    inside = not path.is_absolute() and ".." not in path.parts
    return inside and path.suffix in _NAMED_SUFFIXES and len(text.encode(errors="replace")) < 200 and text.isprintable()
