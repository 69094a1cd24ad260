"""While one thread captures, torch refuses random numbers to all others. So their `generate` waits between tokens."""

import contextlib
import threading
from collections.abc import Iterator

from popcorn.hf.decode.held import NotNow

# Another thread may be waiting for this one.
MOST_SECONDS = 5.0


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._generating: list[int] = []
        self._waiting: set[int] = set()
        self._is_taken = False

    @contextlib.contextmanager
    def generating(self) -> Iterator[None]:
        with self._changed:
            self.give_way()
            self._generating.append(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._generating.remove(threading.get_ident())
                self._changed.notify_all()

    def give_way(self) -> None:
        if not self._is_taken:
            return
        with self._changed:
            self._waiting.add(threading.get_ident())
            self._changed.notify_all()
            try:
                self._changed.wait_for(lambda: not self._is_taken)
            finally:
                self._waiting.remove(threading.get_ident())

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        own = {threading.get_ident()}
        with self._changed:
            self.give_way()
            self._is_taken = True
        try:
            with self._changed:
                if not self._changed.wait_for(lambda: (self._waiting | own).issuperset(self._generating), MOST_SECONDS):
                    raise NotNow("another thread's generate did not pause for its capture")
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._changed.notify_all()


TURNS = Turns()
