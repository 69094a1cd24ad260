"""Warnings that a process gives once."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator

# A warning is for the line that called into these.
_LIBRARIES = ("popcorn", "torch", "transformers", "accelerate", "peft", "trl")
_MOST_SHOWN = 3
_given: set[str] = set()
_lock = threading.Lock()


def warn_once(category: type[Warning], *messages: str, topic: str | None = None) -> None:
    """One warning for the messages not given before. With a `topic`, only its first message is ever given."""
    with _lock:
        new = [message for message in dict.fromkeys(messages) if (topic or message) not in _given]
        _given.update(topic or message for message in new)
    if new:
        more = f"; and {len(new) - _MOST_SHOWN} more, which `popcorn info` lists" if len(new) > _MOST_SHOWN else ""
        warnings.warn(f"popcorn: {'; '.join(new[:_MOST_SHOWN])}{more}", category, stacklevel=_caller_level())


@contextlib.contextmanager
def silenced(*topics: str) -> Iterator[None]:
    """Holds these topics back, without using up their one warning."""
    with _lock:
        new = set(topics) - _given
        _given.update(new)
    try:
        yield
    finally:
        with _lock:
            _given.difference_update(new)


def _caller_level() -> int:
    folders = [folder + os.sep for name in _LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())]
    level, frame, theirs = 1, sys._getframe(1), (*folders, "<popcorn", contextlib.__file__)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(theirs):
        level, frame = level + 1, frame.f_back
    return level
