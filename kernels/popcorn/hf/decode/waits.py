"""Finds a step's waits for the GPU by running it. In a capture, one would break the capture."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from popcorn.hf.decode.held import Uncapturable

_WAITED = "called a synchronizing CUDA operation"


def refuse_waits(work: Callable[[], Any]) -> None:
    places: list[str] = []
    with _implicit_waits(places), _explicit_waits(places):
        work()
    if places:
        raise Uncapturable(f"its step waits for the GPU, in {places[0]}")


@contextlib.contextmanager
def _implicit_waits(places: list[str]) -> Iterator[None]:
    """Such as reading a value. torch warns of those in every thread, and only this thread's count."""
    thread, before = threading.get_ident(), torch.cuda.get_sync_debug_mode()

    def show(message: Any, category: Any, filename: str, lineno: int, *rest: Any, **named: Any) -> None:
        is_own, is_wait = threading.get_ident() == thread, _WAITED in str(message)
        if is_own and is_wait:
            places.append(f"{filename}:{lineno}")
        elif not (is_own or is_wait):
            usual(message, category, filename, lineno, *rest, **named)

    with warnings.catch_warnings(action="always"):
        usual, warnings.showwarning = warnings.showwarning, show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _explicit_waits(places: list[str]) -> Iterator[None]:
    """torch does not warn of `synchronize` on a device or an event, so this watches the thread's calls."""

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and "synchronize" in called.__name__:
            while frame.f_back and frame.f_code.co_name == "synchronize":
                frame = frame.f_back
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    # Another profiler could not be put back.
    if is_free := sys.getprofile() is None:
        sys.setprofile(watch)
    try:
        yield
    finally:
        if is_free:
            sys.setprofile(None)
