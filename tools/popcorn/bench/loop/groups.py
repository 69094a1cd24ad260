"""Starts processes that cannot outlive the loop."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any


@contextlib.contextmanager
def process_group(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """The command and all that it starts are killed when the block ends, or when this process does."""
    child = subprocess.Popen(command, start_new_session=True, **options)
    try:
        # Its input closes however this process ends, even by SIGKILL.
        watch = ["/bin/sh", "-c", 'read _; kill -s KILL -- "-$0"', str(child.pid)]
        with subprocess.Popen(watch, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True):
            yield child
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def ending(code: int) -> str:
    return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
