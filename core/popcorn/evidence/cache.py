"""The dispatch cache: for one op, each measured case with its candidates, fastest first.

A header line, then one JSON line a case. It derives from the records, and loads without pyarrow.
"""

import itertools
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from popcorn.errors import StoreError
from popcorn.evidence.cost import cost_us
from popcorn.evidence.environment import Environment
from popcorn.evidence.field_types import DAMAGE
from popcorn.evidence.record import (
    FAILURES,
    FORMAT_VERSION,
    Fingerprints,
    Record,
    Size,
    Status,
    Timing,
    distinct,
    usable,
)

Sources = dict[str, int]
_NOTHING_MORE = (None, False)


class NewerCacheError(StoreError):
    """A later release wrote this cache, so it must not be overwritten."""


class Entry(NamedTuple):
    """What stands for one implementation at one case in one environment.

    `passed_later` marks a failure whose case has since passed under other fingerprints or library versions.
    """

    environment: Environment
    kind: str
    dims: dict[str, int]
    size: Size
    impl: str
    library: str
    fingerprints: Fingerprints
    status: Status
    reason: str
    thorough: bool
    breach: bool
    timing: Timing | None
    repeats: bool | None = None
    passed_later: bool = False

    @property
    def grad(self) -> bool:
        return self.kind.endswith(" grad")

    def settles(self, thorough: bool, timed: bool) -> bool:
        """Whether such a measurement of its case would add nothing."""
        return self.status != "pass" or (self.thorough >= thorough and (self.timing is not None) >= timed)


def summarise(records: Iterable[Record]) -> list[Entry]:
    slots = defaultdict(list)
    last_passes: dict[tuple[Any, ...], int] = {}
    for record in distinct(records):
        slots[record.slot()].append(record)
        for thorough in {False, record.thorough} if record.status == "pass" else ():
            case = _case_of(record, thorough)
            last_passes[case] = max(last_passes.get(case, 0), record.created_ns)
    entries = []
    for runs in slots.values():
        entry = _standing(runs)
        later = (
            entry.status in FAILURES and last_passes.get(_case_of(runs[-1], entry.thorough), 0) > runs[-1].created_ns
        )
        entries.append(entry._replace(passed_later=later))
    return entries


def _case_of(record: Record, thorough: bool) -> tuple[Any, ...]:
    return record.environment, record.kind, tuple(record.case.dims.items()), record.impl, thorough


def _standing(runs: list[Record]) -> Entry:
    """A wrong result stands for good, since a later pass only shows that it is intermittent. Else the newest does."""
    wrong = [run for run in runs if run.status == "fail"]
    conclusive = [run for run in runs if run.status not in ("oom", "skip")] or runs
    last = max(wrong, key=lambda run: run.breach) if wrong else conclusive[-1]
    last_thorough = next((run for run in reversed(conclusive) if run.thorough), last)
    if last.status == "pass":
        last = last_thorough
    timing = next((run.timing for run in reversed(runs) if run.timing), None) if last.status == "pass" else None
    seen = [run.repeats for run in runs if run.repeats is not None]
    return Entry(
        *(last.environment, last.kind, last.case.dims, last.size, last.impl, last.library, last.fingerprints),
        *(last.status, last.reason, last.thorough, last.breach, timing, all(seen) if seen else None),
    )


def encode(entries: Iterable[Entry], sources: Sources) -> bytes:
    cases = defaultdict(list)
    for entry in entries:
        cases[json.dumps(entry[:4], separators=(",", ":"))].append(entry)
    lines = []
    for _, candidates in sorted(cases.items()):
        candidates.sort(key=_rank)
        fields: dict[str, Any] = {"case": candidates[0][:4], "ranked": [entry[4:-2] for entry in candidates]}
        # Under a key of their own, which a reader that does not know it passes over.
        if any(entry[-2:] != _NOTHING_MORE for entry in candidates):
            fields["more"] = [entry[-2:] for entry in candidates]
        lines.append(json.dumps(fields, separators=(",", ":")) + "\n")
    body = "".join(lines).encode()
    header = {"format": FORMAT_VERSION, "crc32": zlib.crc32(body), "sources": dict(sorted(sources.items()))}
    return json.dumps(header).encode() + b"\n" + body


def _rank(entry: Entry) -> tuple[Any, ...]:
    cost = cost_us(entry.timing, entry.size.tokens, entry.grad) if entry.timing else math.inf
    return (entry.status != "pass", cost, entry.impl, entry.library, entry.fingerprints)


def decode(path: Path, content: bytes, trusted: bool = False) -> tuple[list[Entry], Sources]:
    """Checking each field takes longer than reading it, so a `trusted` file is spared that."""
    head, _, body = content.partition(b"\n")
    try:
        header = json.loads(head)
        if header["format"] > FORMAT_VERSION:
            raise NewerCacheError(f"{path} has the newer format {header['format']}: upgrade popcorn-dispatch")
        if header["crc32"] != zlib.crc32(body):
            raise ValueError("checksum")
        entries = [entry for line in body.splitlines() for entry in _entries(json.loads(line))]
        return entries if trusted else list(map(usable, entries)), dict(header["sources"])
    except DAMAGE as error:
        raise StoreError(f"{path} is damaged: delete it, and it is rebuilt from the records") from error


def _entries(line: dict[str, Any]) -> Iterator[Entry]:
    environment, kind, dims, size = line["case"]
    case = (Environment(*environment), kind, dims, Size(*size))
    for ranked, more in zip(line["ranked"], line.get("more") or itertools.repeat(_NOTHING_MORE), strict=False):
        impl, library, fingerprints, status, reason, thorough, breach, timing = ranked
        prints, timed = Fingerprints(*fingerprints), Timing(*timing) if timing else None
        yield Entry(*case, impl, library, prints, status, reason, thorough, breach, timed, *more)
