"""Keeps built-in adapters' fingerprints beside Python's bytecode, so that a first call need not parse their source."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from popcorn.evidence.files import write_atomically
from popcorn.evidence.fingerprints import messages, static, syntax

FOLDER = Path(importlib.util.cache_from_source(__file__)).parent


@functools.cache
def _algorithm() -> bytes:
    return b"".join(Path(str(module.__file__)).read_bytes() for module in (messages, static, syntax))


def _checksum(value: str, modules: Iterable[static.Dotted]) -> str:
    checksum = hashlib.sha256(_algorithm() + value.encode())
    for name in modules:
        source, package = static.source_of(tuple(name), static.ROOT) or (b"", None)
        checksum.update(f"{'.'.join(name)} {package} {len(source)}".encode() + source)
    return checksum.hexdigest()


def built_in_fingerprint(entry: str, splits: str | None, op: str) -> str:
    path = FOLDER / f"{entry}{f'-{splits}-{op}' if splits else ''}.fingerprint"
    with contextlib.suppress(Exception):
        value, modules, checksum = json.loads(path.read_bytes())
        if checksum == _checksum(value, modules):
            return str(value)
    value, _, modules = static.adapter_fingerprint(entry, splits, op)
    if not sys.dont_write_bytecode:
        with contextlib.suppress(OSError):
            write_atomically(path, json.dumps([value, modules, _checksum(value, modules)]).encode())
    return str(value)
