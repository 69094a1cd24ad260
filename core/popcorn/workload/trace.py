"""Records the cases that a program calls, what ran for each, and what fell back."""

import contextlib
import os
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import OpSpec
from popcorn.errors import CacheWarning, FileFormatError
from popcorn.evidence.lines import Location, as_line, write_lines
from popcorn.implementations.catalog import definition_of
from popcorn.notices import warn_once
from popcorn.workload.items import Item, identity, read_workload

MOST_CASES = 50_000


class Trace:
    """`choices` counts each op's calls by what ran, and `fallbacks` by why something else did not."""

    def __init__(self) -> None:
        self.choices: dict[str, Counter[str]] = defaultdict(Counter)
        self.fallbacks: dict[str, Counter[str]] = defaultdict(Counter)
        self._items: dict[Any, Item] = {}
        self._lock = threading.Lock()

    def note(self, spec: OpSpec, case: Case | None, device: torch.device | None, ran: str, fallback: str) -> None:
        """With no `case`, the call is not one that can be measured."""
        with self._lock:
            self.choices[spec.name][ran] += 1
            if fallback:
                self.fallbacks[spec.name][fallback] += 1
            if case is None:
                return
            key = (device, *identity(spec, case))
            if (item := self._items.get(key)) is not None:
                self._items[key] = item._replace(calls=item.calls + 1)
            elif len(self._items) < MOST_CASES:
                self._items[key] = item = Item(spec.name, case)
                self._first_sight(key[1:], item)
            else:
                self.fallbacks[spec.name][f"not listed, being past the first {MOST_CASES} cases"] += 1

    def _first_sight(self, key: Any, item: Item) -> None:
        pass

    @property
    def cases(self) -> list[Item]:
        """Each has `.op`, `.case` and `.calls`."""
        return [item for items in self.by_device().values() for item in items]

    def by_device(self) -> dict[torch.device, list[Item]]:
        grouped = defaultdict(list)
        with self._lock:
            for (device, *_), item in self._items.items():
                grouped[device].append(item)
        return grouped

    def save(self, path: Location) -> None:
        """Writes a workload file, for `popcorn fill --workload`."""
        write_lines(path, [as_line(item.fields() | {"calls": item.calls}) for item in self.cases])

    def __repr__(self) -> str:
        cases = Counter(item.op for item in self.cases)
        rows = [("op", "calls", "cases", "choices", "fallbacks")]
        for op, choices in sorted(self.choices.items()):
            rows.append((op, str(choices.total()), str(cases[op]), _tally(choices), _tally(self.fallbacks.get(op))))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines) if self.choices else "No op was called."


def _tally(counts: Counter[str] | None) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.most_common()) if counts else "none"


class AppendingTrace(Trace):
    """Appends each case at first sight, so that ranks can share a file and a killed run loses nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._written = path, set()
        with contextlib.suppress(FileFormatError):
            self._written = {identity(definition_of(item.op).spec, item.case) for item in read_workload(path)}

    def _first_sight(self, key: Any, item: Item) -> None:
        if key in self._written:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b", buffering=0) as file:
                file.seek(0)
                encoding = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}.get(file.read(2) or b"", "utf-8")
                newline = "\n".encode(encoding)
                file.seek(max(0, file.seek(0, os.SEEK_END) - len(newline)))
                unfinished = file.read() not in (b"", newline)
                file.write(newline * unfinished + as_line(item.fields()).encode(encoding))
        except OSError as error:
            warn_once(CacheWarning, f"POPCORN_TRACE: cannot write {self._path} ({error.strerror})")

    def report(self) -> None:
        if self.choices:
            print(f"popcorn: traced into {self._path}\n{self}", file=sys.stderr)
