"""One op's evidence, local over pulled and shipped, kept in step with the folders that hold it."""

import os
import statistics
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
from popcorn.evidence.record import Record, Timing
from popcorn.evidence.store import Origin

_FEWEST_FOR_A_MEDIAN = 5
_HOST_NOISE = 4.0


class Evidence(NamedTuple):
    """`remoteness` is 0 for this very environment; it grows by 1 for other versions and by 2 for another model.

    `steady` is the entry's timing with the noise of a single host measurement taken out.
    """

    entry: Entry
    remoteness: int
    origin: Origin
    steady: Timing | None

    @property
    def shipped(self) -> bool:
        """Pulled evidence ranks with the shipped, so that a pass in one cannot hide a failure in the other."""
        return self.origin != "local"

    @property
    def precedence(self) -> tuple[int, bool]:
        return self.remoteness, self.shipped


class Ledger:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._lock = threading.RLock()
        self._stamp: object = None
        self._unsaved: list[Record] = []
        self._by_impl: dict[tuple[str, str], list[tuple[Entry, Origin]]] | None = None
        self._fresh: dict[tuple[str, Environment], list[Evidence]] = {}

    def moved(self) -> bool:
        """Whether the folders, or the variables that choose them, changed since the last look."""
        root = store.local_root()
        written, pulled = _state(root, "records", self._subject.spec.name), _state(root, store.PULL_FILE)
        stamp = (root, written, pulled, store.switched_on("POPCORN_SKIP_REPORTS"))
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
                stored = self._loaded().get((name, place.arch), ())
                fresh = [(entry, origin) for entry, origin in stored if self._subject.staleness(entry) is None]
                self._fresh[name, place] = [
                    Evidence(entry, _remoteness(entry, place, library), origin, steady)
                    for (entry, origin), steady in zip(fresh, _steadied(fresh), strict=True)
                ]
            return self._fresh[name, place]

    def _loaded(self) -> dict[tuple[str, str], list[tuple[Entry, Origin]]]:
        with self._lock:
            if self._by_impl is not None:
                return self._by_impl
            stores = store.all_stores()
            entries: list[tuple[Entry, Origin]] = [(entry, "local") for entry in summarise(self._unsaved)]
            entries += [(entry, each.origin) for each in stores for entry in each.entries(self._subject.spec.name)]
            loaded = self._by_impl = defaultdict(list)
            for entry, origin in entries:
                loaded[entry.impl, entry.environment.arch].append((entry, origin))
        warn_once(CacheWarning, *(problem for each in stores for problem in each.problems))
        return loaded


def _state(*parts: str) -> tuple[int, int, int] | None:
    try:
        state = os.stat(os.path.join(*parts))
    except OSError:
        return None
    return state.st_mtime_ns, state.st_size, state.st_ino


def _remoteness(entry: Entry, place: Environment, library: str) -> int:
    there = entry.environment
    other_versions = (there.torch, there.triton, entry.library) != (place.torch, place.triton, library)
    return 2 * (there.model != place.model) + other_versions


def _steadied(stored: list[tuple[Entry, Origin]]) -> list[Timing | None]:
    """Launching GPU work costs the host about the same at any size, so the median over sizes is the better figure.

    A time far from that median, or of a call that waits for the GPU, does depend on its size and is kept.
    """
    hosts = defaultdict(list)
    groups = [(entry.environment, entry.library, entry.kind, origin) for entry, origin in stored]
    for group, (entry, _) in zip(groups, stored, strict=True):
        if entry.timing and entry.timing.busy_us not in (None, entry.timing.host_us):
            hosts[group].append(entry.timing.host_us)
    usual = {group: statistics.median(times) for group, times in hosts.items() if len(times) >= _FEWEST_FOR_A_MEDIAN}

    def steady(timing: Timing | None, median: float | None) -> Timing | None:
        if timing is None or median is None or timing.busy_us == timing.host_us:
            return timing
        return timing._replace(host_us=median) if 1 / _HOST_NOISE < timing.host_us / median < _HOST_NOISE else timing

    return [steady(entry.timing, usual.get(group)) for group, (entry, _) in zip(groups, stored, strict=True)]
