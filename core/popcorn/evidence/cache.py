"""The dispatch cache: for one op, each measured case with its candidates, fastest first.

A header line, then one JSON line a case. It derives from the records, and loads without pyarrow.
"""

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
from popcorn.evidence.record import FORMAT_VERSION, Fingerprints, Record, Size, Timing, distinct

Sources = dict[str, int]


class NewerCacheError(StoreError):
    """A later release wrote this cache, so it must not be overwritten."""


class Entry(NamedTuple):
    """What stands for one implementation at one case in one environment."""

    environment: Environment
    kind: str
    dims: dict[str, int]
    size: Size
    impl: str
    library: str
    fingerprints: Fingerprints
    status: str
    reason: str
    thorough: bool
    breach: bool
    timing: Timing | None

    @property
    def grad(self) -> bool:
        return self.kind.endswith(" grad")


def summarise(records: Iterable[Record]) -> list[Entry]:
    slots = defaultdict(list)
    for record in distinct(records):
        slots[record.slot()].append(record)
    return [_standing(runs) for runs in slots.values()]


def _standing(runs: list[Record]) -> Entry:
    """A wrong result stands for good, since a later pass only shows that it is intermittent. Else the newest does."""
    wrong = [run for run in runs if run.status == "fail"]
    conclusive = [run for run in runs if run.status not in ("oom", "skip")] or runs
    last = max(wrong, key=lambda run: run.breach) if wrong else conclusive[-1]
    last_thorough = next((run for run in reversed(conclusive) if run.thorough), last)
    if last.status == "pass":
        last = last_thorough
    timing = next((run.timing for run in reversed(runs) if run.timing), None) if last.status == "pass" else None
    return Entry(
        *(last.environment, last.kind, last.case.dims, last.size, last.impl, last.library, last.fingerprints),
        *(last.status, last.reason, last.thorough, last.breach, timing),
    )


def encode(entries: Iterable[Entry], sources: Sources) -> bytes:
    cases = defaultdict(list)
    for entry in entries:
        cases[json.dumps(entry[:4], separators=(",", ":"))].append(entry)
    lines = []
    for case, candidates in sorted(cases.items()):
        ranked = [entry[4:] for entry in sorted(candidates, key=_rank)]
        lines.append(f'{{"case":{case},"ranked":{json.dumps(ranked, separators=(",", ":"))}}}\n')
    body = "".join(lines).encode()
    header = {"format": FORMAT_VERSION, "crc32": zlib.crc32(body), "sources": dict(sorted(sources.items()))}
    return json.dumps(header).encode() + b"\n" + body


def _rank(entry: Entry) -> tuple[Any, ...]:
    cost = cost_us(entry.timing, entry.size.tokens, entry.grad) if entry.timing else math.inf
    return (entry.status != "pass", cost, entry.impl, entry.library, entry.fingerprints)


def decode(path: Path, content: bytes) -> tuple[list[Entry], Sources]:
    head, _, body = content.partition(b"\n")
    try:
        header = json.loads(head)
        if header["format"] > FORMAT_VERSION:
            raise NewerCacheError(f"{path} has the newer format {header['format']}: upgrade popcorn-dispatch")
        if header["crc32"] != zlib.crc32(body):
            raise ValueError("checksum")
        return [entry for line in body.splitlines() for entry in _entries(json.loads(line))], dict(header["sources"])
    except (KeyError, TypeError, ValueError) as error:
        raise StoreError(f"{path} is damaged: delete it, and it is rebuilt from the records") from error


def _entries(line: dict[str, Any]) -> Iterator[Entry]:
    environment, kind, dims, size = line["case"]
    case = (Environment(*environment), kind, dims, Size(*size))
    for impl, library, fingerprints, status, reason, thorough, breach, timing in line["ranked"]:
        prints, timed = Fingerprints(*fingerprints), Timing(*timing) if timing else None
        yield Entry(*case, impl, library, prints, status, reason, thorough, breach, timed)
