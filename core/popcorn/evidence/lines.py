"""Writes JSON Lines, and reads it as people save it: with a byte order mark, any line ending, blanks and comments."""

import codecs
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from popcorn.declare.messages import shortened
from popcorn.errors import FileFormatError, StoreError
from popcorn.evidence.files import write_atomically

Item = TypeVar("Item")
Location = str | os.PathLike[str]

MOST_BYTES = 2**25
LONGEST_VALUE = 1000


def read_lines(location: Location, parse: Callable[[dict[str, Any]], Item]) -> list[Item]:
    """`parse` raises ValueError for a bad line, which is then named by its number."""
    path = Path(location).expanduser()
    items = []
    for number, line in enumerate(_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        # Files that were joined carry a mark at each seam.
        if not (line := line.replace("\ufeff", "").strip()) or line.startswith(("#", "//")):
            continue
        try:
            if not line.startswith("{"):
                raise ValueError(f"expected one JSON object on each line, in braces, got {line[:20]!r}")
            items.append(parse(json.loads(line, object_pairs_hook=_checked_object)))
        except json.JSONDecodeError as error:
            raise FileFormatError(f"{path}, line {number}: not JSON: {error.msg} at column {error.colno}") from None
        except RecursionError:
            raise FileFormatError(f"{path}, line {number}: its brackets nest too deeply") from None
        except ValueError as error:
            raise FileFormatError(f"{path}, line {number}: {shortened(str(error), 400)}") from None
    return items


def require_short(name: str, value: object) -> None:
    if len(text := repr(value)) > LONGEST_VALUE:
        raise ValueError(f"{shortened(name)} is over the limit of {LONGEST_VALUE:,} characters: {shortened(text)}")


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise FileFormatError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise FileFormatError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8", errors="replace")


def _checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(value, dict):
            require_short(f'"{key}"', value)
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def as_line(fields: dict[str, Any]) -> str:
    return json.dumps(fields, default=repr) + "\n"


def write_lines(location: Location, lines: Iterable[str]) -> None:
    try:
        write_atomically(Path(location).expanduser(), "".join(lines).encode())
    except OSError as error:
        raise StoreError(f"cannot write {location}: {error.strerror}") from error
