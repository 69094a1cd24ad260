"""How each implementation stands at one case on one device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from popcorn.declare.case import Case
from popcorn.declare.plan import Planned
from popcorn.dispatch.implementation import Implementation, PlainTorch
from popcorn.dispatch.ledger import Evidence
from popcorn.dispatch.selection import Call, admitting_pass, recorded_failure
from popcorn.dispatch.subject import Subject
from popcorn.evidence.cache import Entry
from popcorn.evidence.cost import cost_us
from popcorn.evidence.environment import Environment
from popcorn.evidence.record import FAILURES, REFERENCE
from popcorn.evidence.store import Origin, Store

Json = dict[str, Any]
_STATUSES = {"fail": "wrong result", "oom": "out of memory", "skip": "skipped"}


class Stored(NamedTuple):
    entry: Entry
    origin: Origin
    stale: str | None


def read(name: str, subject: Subject | None, stores: Sequence[Store]) -> list[Stored]:
    """In the order of the stores, so local first."""
    return [
        Stored(entry, store.origin, subject.staleness(entry) if subject else None)
        for store in stores
        for entry in store.entries(name)
    ]


class Results:
    """A result's `state` is pass, failed, stale, unmeasured or unsupported.

    A timed pass has an `objection` if dispatch would not admit it, however fast it is.
    """

    def __init__(self, subject: Subject | None, stored: list[Stored], place: Environment, device_type: str) -> None:
        self._subject, self._device_type = subject, device_type
        self._evidence: dict[str, list[Evidence]] = defaultdict(list)
        self._failing: set[tuple[str, str | None]] = set()
        self._lacks: dict[tuple[str, str, str, bool], str] = {}
        for entry, origin, stale in stored:
            if entry.environment.arch == place.arch and not stale:
                remoteness = 2 * (entry.environment.model != place.model)
                self._evidence[entry.impl].append(Evidence(entry, remoteness, origin, entry.timing))
                if entry.status in FAILURES:
                    self._failing.add((entry.impl, None if entry.breach else entry.kind))

    def at(self, case: Case | None, planned: Planned | None, found: list[Stored]) -> list[Json]:
        """A stale result is left out once it has been measured again."""
        results = [self._recorded(each, case, bool(planned and planned.timed)) for each in found]
        fresh = {result["impl"] for result in results if result["state"] != "stale"}
        results = [result for result in results if result["state"] != "stale" or result["impl"] not in fresh]
        if self._subject and planned:
            recorded = {each.entry.impl for each in found}
            for name, impl in self._subject.implementations.items():
                # The reference is what checks compare with, so it is only ever timed.
                if name not in recorded and (planned.timed or name != REFERENCE):
                    results.append(self._missing(impl, planned.case))
        return results

    def _missing(self, impl: Implementation, case: Case) -> Json:
        if impl.manifest and not isinstance(impl, PlainTorch) and self._device_type not in impl.manifest.devices:
            reason = f"needs {' or '.join(impl.manifest.devices)} tensors"
        else:
            reason = "; ".join(refusal.reason for refusal in impl.limit_refusals(case))
        return {"impl": impl.name, "state": "unsupported" if reason else "unmeasured", "reason": reason or "no record"}

    def _recorded(self, stored: Stored, case: Case | None, should_be_timed: bool) -> Json:
        entry = stored.entry
        library = f", library {entry.library}" if entry.library else ""
        source = f"{stored.origin}, torch {entry.environment.torch}{library}"
        result: Json = {"impl": entry.impl, "source": source}
        if stored.stale:
            return result | {"state": "stale", "reason": stored.stale}
        if entry.status != "pass":
            what = "breach of contract" if entry.breach else _STATUSES.get(entry.status, entry.status)
            state = "failed" if entry.status in FAILURES else "unmeasured"
            return result | {"state": state, "reason": f"{what}: {entry.reason}"}
        if not (figures := _figures(entry)):
            lacking = {"state": "unmeasured", "reason": "passed, but is not timed"}
            return result | (lacking if should_be_timed else {"state": "pass"})
        return result | {"state": "pass", "objection": self._objection(entry, case)} | figures

    def _objection(self, entry: Entry, case: Case | None) -> str:
        """Without a failure nearby, the answer is the same for every size of one class."""
        if self._subject is None or case is None or entry.impl == REFERENCE:
            return ""
        if (impl := self._subject.implementations.get(entry.impl)) and (caution := impl.caution(case)):
            return caution
        key = (entry.impl, entry.kind, entry.size.shape_class, entry.size.huge)
        if key in self._lacks and self._failing.isdisjoint([(entry.impl, None), (entry.impl, entry.kind)]):
            return self._lacks[key]
        call, evidence = Call(self._subject.spec, case), self._evidence[entry.impl]
        # A case that was read back from its kind lacks the autocast and the switches.
        call.kind = entry.kind
        if key not in self._lacks:
            self._lacks[key] = admitting_pass(call, evidence)[1]
        return recorded_failure(call, evidence) or self._lacks[key]


def _figures(entry: Entry) -> Json:
    """On a CPU the host's time is also the busy time."""
    if (timing := entry.timing) is None:
        return {}
    times = {
        "cost": cost_us(timing, entry.size.tokens, entry.grad),
        "wall": timing.wall_us,
        "busy": timing.busy_us or timing.host_us,
    }
    if not all(0 < time < math.inf for time in times.values()):
        return {}
    return {name: round(time, 3) for name, time in times.items()} | {
        "peak": timing.peak_bytes,
        "held": timing.held_bytes,
    }
