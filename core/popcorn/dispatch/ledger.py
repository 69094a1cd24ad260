"""One op's evidence, local over shipped, kept in step with the folders that hold it."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from popcorn.dispatch.notices import warn_once
from popcorn.dispatch.subject import Subject
from popcorn.errors import CacheWarning, StoreError
from popcorn.evidence import store
from popcorn.evidence.cache import Entry, summarise
from popcorn.evidence.environment import Environment
from popcorn.evidence.record import Record


class Evidence(NamedTuple):
    """`remoteness` is 0 for this very environment; it grows by 1 for other versions and by 2 for another model."""

    entry: Entry
    remoteness: int
    shipped: bool

    @property
    def precedence(self) -> tuple[int, bool]:
        return self.remoteness, self.shipped


class Ledger:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._lock = threading.RLock()
        self._stamp: object = None
        self._unsaved: list[Record] = []
        self._by_impl: dict[tuple[str, str], list[tuple[Entry, bool]]] | None = None
        self._fresh: dict[tuple[str, Environment], list[Evidence]] = {}

    def moved(self) -> bool:
        """Whether the folders, or the variables that choose them, changed since the last look."""
        root = store.local_root()
        try:
            state = os.stat(os.path.join(root, "records", self._subject.spec.name))
            written: object = (state.st_mtime_ns, state.st_size, state.st_ino)
        except OSError:
            written = None
        stamp = (root, written, store.switched_on("POPCORN_SKIP_REPORTS"))
        with self._lock:
            changed, self._stamp = stamp != self._stamp, stamp
            if changed:
                self.forget()
        return changed

    def forget(self) -> None:
        with self._lock:
            self._by_impl, self._fresh = None, {}

    def add(self, records: Sequence[Record]) -> None:
        """Records that cannot be stored still count for the rest of this process."""
        local = store.local_store()
        with self._lock:
            try:
                local.append(records)
                # Brings the cache up to date, so that the next process need not read Parquet.
                local.entries(self._subject.spec.name)
            except StoreError as error:
                self._unsaved += records
                warn_once(CacheWarning, str(error))
            self.forget()

    def stale(self, name: str, place: Environment) -> str | None:
        reasons = (self._subject.staleness(entry) for entry, _ in self._loaded().get((name, place.arch), ()))
        return next(filter(None, reasons), None)

    def fresh(self, name: str, place: Environment) -> list[Evidence]:
        """Evidence never crosses architectures."""
        with self._lock:
            if (name, place) not in self._fresh:
                library = self._subject.named(name).library
                self._fresh[name, place] = [
                    Evidence(entry, _remoteness(entry, place, library), shipped)
                    for entry, shipped in self._loaded().get((name, place.arch), ())
                    if self._subject.staleness(entry) is None
                ]
            return self._fresh[name, place]

    def _loaded(self) -> dict[tuple[str, str], list[tuple[Entry, bool]]]:
        with self._lock:
            if self._by_impl is not None:
                return self._by_impl
            stores = store.all_stores()
            entries = [(entry, False) for entry in summarise(self._unsaved)]
            entries += [(entry, each.read_only) for each in stores for entry in each.entries(self._subject.spec.name)]
            loaded = self._by_impl = defaultdict(list)
            for entry, shipped in entries:
                loaded[entry.impl, entry.environment.arch].append((entry, shipped))
        warn_once(CacheWarning, *(problem for each in stores for problem in each.problems))
        return loaded


def _remoteness(entry: Entry, place: Environment, library: str) -> int:
    there = entry.environment
    other_versions = (there.torch, there.triton, entry.library) != (place.torch, place.triton, library)
    return 2 * (there.model != place.model) + other_versions
