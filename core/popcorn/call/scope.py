"""Forcing a backend for a call or a block."""

import operator
import threading
from contextvars import ContextVar
from typing import Any

import torch


class _Mirror(threading.local):
    def __init__(self) -> None:
        # Dynamo would not notice an instance's attribute coming to hide the class's.
        self.forced: str | None = None


class Scope:
    """The backends forced on one op, innermost last. Local to the thread or task."""

    def __init__(self, op: str) -> None:
        self.stack: ContextVar[tuple[str, ...]] = ContextVar(f"popcorn.{op}", default=())
        # torch.compile can trace a thread-local, but not a ContextVar.
        self.mirror = _Mirror()

    def current(self) -> str | None:
        stack = self.stack.get()
        return stack[-1] if stack else None

    def set(self, stack: tuple[str, ...]) -> None:
        self.stack.set(stack)
        self.mirror.forced = self.current()


class Forced:
    """What `op["name"]` gives: call it, or use it as a context manager."""

    # torch 2.5's Dynamo prints an instance that it has not initialised.
    _title = ""

    def __init__(self, op: Any, scope: Scope, backend: str) -> None:
        self._op, self._scope, self.backend = op, scope, backend
        self._title = op.name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, backend=self.backend, **kwargs)

    def __enter__(self) -> "Forced":
        if torch.compiler.is_dynamo_compiling():
            self._outer, self._scope.mirror.forced = self._scope.mirror.forced, self.backend
        else:
            self._scope.set((*self._scope.stack.get(), self.backend))
        return self

    def __exit__(self, *exception: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._scope.mirror.forced = self._outer
        else:
            self._scope.set(self._scope.stack.get()[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._op, self.backend)

    def __repr__(self) -> str:
        return self._title and f"{self._title}[{self.backend!r}]"
