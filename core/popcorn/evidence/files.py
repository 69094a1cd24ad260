"""Atomic writes."""

import contextlib
import os
import re
import time
import uuid
import zlib
from pathlib import Path

_DRAFT = re.compile(r"\.[0-9a-f]{32}(?:-(?P<machine>\w+)-(?P<process>\d{1,9}))?\.tmp")
# For a writer on another machine, which cannot be asked whether it lives.
_ABANDONED_SECONDS = 24 * 3600


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the whole file or none of it, even if the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_drafts(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}-{_machine() or 'unknown'}-{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def clear_drafts(folder: Path) -> None:
    """Those that a killed writer left."""
    with contextlib.suppress(OSError):
        for draft in filter(None, map(_DRAFT.fullmatch, os.listdir(folder))):
            with contextlib.suppress(OSError):
                if _is_abandoned(folder / draft[0], draft["machine"], draft["process"]):
                    os.unlink(folder / draft[0])


def _is_abandoned(path: Path, machine: str | None, process: str) -> bool:
    if not machine or machine != _machine():
        return time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
    try:
        os.kill(int(process), 0)
    except ProcessLookupError:
        return True
    return False


def _machine() -> str | None:
    """Where process numbers mean what they do here: this boot, and this container. Only Linux tells."""
    try:
        place = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return None
    return f"{zlib.crc32(place.encode()):08x}"
