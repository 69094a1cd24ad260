"""One op's stored entries, local over pulled and shipped, kept in step with the folders that hold them."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence

from popcorn.errors import CacheWarning, StoreError
from popcorn.evidence import store
from popcorn.evidence.cache import Entry, summarise
from popcorn.evidence.findings import Evidence
from popcorn.evidence.record import Record
from popcorn.evidence.store import Origin, Store
from popcorn.notices import warn_once

Entries = list[tuple[Entry, Origin]]
# Gives each implementation's evidence by its name.
Lookup = Callable[[str], Evidence]


def entries_in(stores: Iterable[Store], op: str) -> Entries:
    return [(entry, each.origin) for each in stores for entry in each.entries(op)]


class EvidenceIndex:
    """`interpret` knows the op's code, and so what is stale."""

    def __init__(self, op: str, interpret: Callable[[Entries], Lookup]) -> None:
        self._op, self._interpret = op, interpret
        self._lock = threading.RLock()
        self._stamp: object = None
        self._unsaved: list[Record] = []
        self._lookup: Lookup | None = None

    def moved(self) -> bool:
        """Whether the folders, or the variables that choose them, changed since the last look."""
        root = store.local_root()
        written, pulled = _state(root, "records", self._op), _state(root, store.PULL_FILE)
        stamp = (root, written, pulled, store.switched_on("POPCORN_SKIP_REPORTS"))
        with self._lock:
            changed, self._stamp = stamp != self._stamp, stamp
            if changed:
                self.forget()
        return changed

    def forget(self) -> None:
        with self._lock:
            self._lookup = None

    def add(self, records: Sequence[Record]) -> None:
        """Records that cannot be stored still count for the rest of this process."""
        local = store.local_store()
        with self._lock:
            try:
                local.append(records)
                # Brings the cache up to date, so that the next process need not read Parquet.
                local.entries(self._op)
            except StoreError as error:
                self._unsaved += records
                warn_once(CacheWarning, str(error))
            self.forget()

    def of(self, impl: str) -> Evidence:
        with self._lock:
            if (lookup := self._lookup) is None:
                stores = store.all_stores()
                unsaved: Entries = [(entry, "local") for entry in summarise(self._unsaved)]
                lookup = self._lookup = self._interpret(unsaved + entries_in(stores, self._op))
                warn_once(CacheWarning, *(problem for each in stores for problem in each.problems))
            return lookup(impl)


def _state(*parts: str) -> tuple[int, int, int] | None:
    try:
        state = os.stat(os.path.join(*parts))
    except OSError:
        return None
    return state.st_mtime_ns, state.st_size, state.st_ino
