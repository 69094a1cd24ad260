"""The coordinator's handle on one worker."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing import Pipe

import torch

from popcorn.checks.tasks import FIRST_USE_SWITCH, Order, Reply
from popcorn.evidence.record import scrub

_START_SECONDS = 600.0
# A scheduler ends a job by signalling its processes one by one. If ours is about to come, the kernel is not to blame.
_GRACE_SECONDS = 1.0
# How `last_words` begins for a worker that was ended from outside, as by a host that is out of memory.
KILLED = ("the worker ended with signal 9 ", "the worker ended with signal 15 ")
_CALLERS_OWN = ("POPCORN_VALIDATE", "POPCORN_BENCH", "POPCORN_TRACE", "POPCORN_FROZEN")


class Process:
    def __init__(self, device: torch.device, modules: Sequence[str]) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name not in _CALLERS_OWN}
        # A kernel under test may call ops, which must not start workers of their own.
        ours = {"PYTHONPATH": os.pathsep.join(sys.path), FIRST_USE_SWITCH: "0"}
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-c", "from popcorn.checks.worker import main; main()", str(theirs.fileno())],
            # The workers are the parallelism, so Inductor needs no pool of its own.
            env={"TORCHINDUCTOR_COMPILE_THREADS": "1"} | inherited | ours,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        theirs.close()
        self.connection.send((device, list(modules)))
        self.ready = False
        self.order: Order | None = None
        self.deadline = time.monotonic() + _START_SECONDS
        self.paused_at: float | None = None

    @property
    def busy(self) -> bool:
        return self.order is not None or not self.ready

    def send(self, order: Order, seconds: float) -> None:
        self.order, self.deadline = order, time.monotonic() + seconds
        # A worker that has died shows itself on the next read.
        with contextlib.suppress(OSError):
            self.connection.send(order)

    def receive(self) -> Reply | None:
        """None if the worker has died."""
        try:
            reply: Reply = self.connection.recv()
        except (EOFError, OSError):
            return None
        self.ready = True
        return reply

    def overdue(self) -> bool:
        return self.busy and self.paused_at is None and time.monotonic() > self.deadline

    def has_exited(self) -> bool:
        """A child of the worker may hold its pipe open, so the pipe alone cannot tell."""
        return self._child.poll() is not None

    def pause(self) -> None:
        if self.paused_at is None:
            self.paused_at = time.monotonic()
            self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        if self.paused_at is not None:
            self.deadline += time.monotonic() - self.paused_at
            self.paused_at = None
            self._signal(signal.SIGCONT)

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        code = self._child.returncode or 0
        if -code in (signal.SIGTERM, signal.SIGKILL):
            time.sleep(_GRACE_SECONDS)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        ending = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        return scrub(f"the worker ended with {ending}" + (f": {lines[-1]}" if lines else ""))

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._child.wait()
        self.connection.close()
        self._log.close()

    def _signal(self, number: int) -> None:
        """To its whole group, which holds the compilers that it started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)
