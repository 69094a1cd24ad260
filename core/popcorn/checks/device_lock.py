"""Keeps separate `fill` commands from disturbing each other's timings on one device."""

import itertools
import os
import tempfile
from pathlib import Path

import torch
from filelock import BaseFileLock, FileLock, Timeout


class DeviceLock:
    """Shared while checking, exclusive while timing. The system drops it if its holder is killed.

    Each checker holds a file of its own, which it takes at a gate. A timer keeps the gate while it waits for those
    files, so that a stream of checks cannot starve it.
    """

    def __init__(self, device: torch.device) -> None:
        name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
        self._folder = Path(tempfile.gettempdir(), f"popcorn-{os.getuid()}-{name}.locks")
        self._folder.mkdir(0o700, exist_ok=True)
        if self._folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{self._folder} is another user's: set TMPDIR to a folder of your own")
        self._gate: BaseFileLock | None = None
        self._checking: BaseFileLock | None = None
        # A CPU has other users anyway, so there only timings take turns.
        self._checks_wait = device.type == "cuda"

    def try_timing(self) -> bool:
        """Call it with this command's own checks paused, and again until it succeeds."""
        self._checking = _released(self._checking)
        self._gate = self._gate or _taken(self._folder / "gate")
        return self._gate is not None and all(map(_is_free, self._folder.glob("check-*")))

    def try_checking(self) -> bool:
        """False while another command times, or waits to."""
        if not self._checks_wait:
            self.release()
            return True
        if not (gate := self._gate or _taken(self._folder / "gate")):
            return False
        free = filter(None, (_taken(self._folder / f"check-{number}") for number in itertools.count()))
        self._checking = self._checking or next(free)
        self._gate = _released(gate)
        return True

    def release(self) -> None:
        self._checking, self._gate = _released(self._checking), _released(self._gate)

    close = release


def _taken(path: Path) -> BaseFileLock | None:
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def _released(lock: BaseFileLock | None) -> BaseFileLock | None:
    if lock:
        lock.release()
    return None


def _is_free(path: Path) -> bool:
    lock = _taken(path)
    _released(lock)
    return lock is not None
