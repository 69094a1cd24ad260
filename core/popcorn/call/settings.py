"""What bears on every op's choice: the objective, frozen choices, and running traces."""

import atexit
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from popcorn.errors import ArgumentError
from popcorn.evidence.lines import Location
from popcorn.selection.objective import Objective
from popcorn.workload.frozen import Frozen
from popcorn.workload.trace import AppendingTrace, Trace


class _Mirror(threading.local):
    """The block's objective, where torch.compile can read it."""

    def __init__(self) -> None:
        # Dynamo would not notice an instance's attribute coming to hide the class's.
        self.objective = ""


class Settings:
    """Compiled code is guarded on `stamp`, so a new one makes it choose again."""

    def __init__(self) -> None:
        self.process_objective = Objective()
        self.block_objective: ContextVar[Objective | None] = ContextVar("popcorn.objective", default=None)
        self.mirror = _Mirror()
        self.frozen: Frozen | None = None
        self.traces: tuple[Trace, ...] = ()
        self.routers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.lock = threading.RLock()
        self.stamp = "0"
        self._stamps = itertools.count(1)
        self._variables: dict[str, str] = {}

    @property
    def objective(self) -> Objective:
        return self.block_objective.get() or self.process_objective

    def changed(self, recompile: bool = True) -> None:
        with self.lock:
            if recompile:
                self.stamp = str(next(self._stamps))
            for router in self.routers:
                router.forget()

    def look(self) -> None:
        """Applies each variable that changed since the last look. One that is wrong raises every time."""
        for name, apply in _VARIABLES.items():
            if (value := os.environ.get(name, "").strip()) != self._variables.get(name, ""):
                with self.lock:
                    if value != self._variables.get(name, ""):
                        apply(value)
                        self._variables[name] = value
                        self.changed(recompile=name != "POPCORN_TRACE")


def _use_objective(text: str) -> None:
    try:
        settings.process_objective = Objective.parse(text or "time")
    except ArgumentError as error:
        raise ArgumentError(f"POPCORN_OBJECTIVE: {error}") from None


def _use_frozen(path: str) -> None:
    settings.frozen = Frozen.read(path) if path else None


def _use_trace(path: str) -> None:
    settings.traces = tuple(each for each in settings.traces if not isinstance(each, AppendingTrace))
    if path:
        settings.traces += (started := AppendingTrace(Path(path).expanduser().absolute()),)
        atexit.register(started.report)


_VARIABLES = {"POPCORN_OBJECTIVE": _use_objective, "POPCORN_FROZEN": _use_frozen, "POPCORN_TRACE": _use_trace}
settings = Settings()


def set_objective(name: str, slowdown: float | None = None) -> None:
    """For the process: "time", "memory", or "memory" at no more than `slowdown` times the least time."""
    chosen = Objective.of(name, slowdown)
    settings.look()
    if chosen != settings.process_objective:
        settings.process_objective = chosen
        settings.changed()


def objective(name: str, slowdown: float | None = None) -> contextlib.AbstractContextManager[Any]:
    """`set_objective` for a block. It nests, and is local to the thread or task."""
    return _block(Objective.of(name, slowdown))


@contextlib.contextmanager
def _block(chosen: Objective) -> Iterator[None]:
    token = settings.block_objective.set(chosen)
    settings.mirror.objective = str(chosen)
    try:
        yield
    finally:
        settings.block_objective.reset(token)
        settings.mirror.objective = str(settings.block_objective.get() or "")


class TraceBlock(Trace):
    def __init__(self, file: Location | None = None, quiet: bool = False) -> None:
        super().__init__()
        self._file, self._quiet = file, quiet

    def __enter__(self) -> "TraceBlock":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if not self._quiet:
            print(self)
        if self._file is not None:
            self.save(self._file)

    def start(self) -> None:
        with settings.lock:
            settings.traces = (*settings.traces, self)
            settings.changed(recompile=False)

    def stop(self) -> None:
        with settings.lock:
            settings.traces = tuple(each for each in settings.traces if each is not self)


def trace(file: Location | None = None, *, quiet: bool = False) -> TraceBlock:
    """A block that records every thread's calls. At its end it prints a summary, and saves the cases to `file`."""
    return TraceBlock(file, quiet)
