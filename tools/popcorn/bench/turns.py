"""Keeps separate `fill` commands from disturbing each other's timings on one device."""

import fcntl
import os
import tempfile
from pathlib import Path

import torch


class DeviceLock:
    """Shared while checking, exclusive while timing. The system drops it if its holder is killed."""

    def __init__(self, device: torch.device) -> None:
        name = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else device.type
        path = Path(tempfile.gettempdir(), f"popcorn-{os.getuid()}-{name}.lock")
        self._file = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        # Held by whoever waits to time, so that a stream of checks cannot starve it.
        self._queue = os.open(path.with_suffix(".queue"), os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        # A CPU has other users anyway, so there only timings take turns.
        self._checks_wait = device.type == "cuda"

    def try_timing(self) -> bool:
        """Call it with this command's own checks paused, and again until it succeeds."""
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return _try(self._queue, fcntl.LOCK_EX) and _try(self._file, fcntl.LOCK_EX)

    def try_checking(self) -> bool:
        """False while another command times, or waits to."""
        if not self._checks_wait:
            self.release()
            return True
        allowed = _try(self._queue, fcntl.LOCK_SH) and _try(self._file, fcntl.LOCK_SH)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        return allowed

    def release(self) -> None:
        for file in (self._file, self._queue):
            fcntl.flock(file, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._file)
        os.close(self._queue)


def _try(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
