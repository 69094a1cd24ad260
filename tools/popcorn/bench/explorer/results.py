"""How each implementation stands at one case on one device."""

import math
from collections.abc import Sequence
from typing import Any

from popcorn.declare.case import Case
from popcorn.declare.plan import Planned
from popcorn.evidence.admission import admit
from popcorn.evidence.cache import Entry
from popcorn.evidence.cost import cost_us
from popcorn.evidence.environment import Environment
from popcorn.evidence.findings import Stored
from popcorn.evidence.index import entries_in
from popcorn.evidence.position import Position
from popcorn.evidence.record import FAILURES, REFERENCE
from popcorn.evidence.store import Store
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation, PlainTorch
from popcorn.selection.candidates import assess_on, ranked
from popcorn.selection.objective import Criteria

Json = dict[str, Any]
_STATUSES = {"fail": "wrong result", "oom": "out of memory", "skip": "skipped"}


def read(name: str, definition: OpDefinition | None, stores: Sequence[Store]) -> list[Stored]:
    """In the order of the stores, so local first."""
    found = entries_in(stores, name)
    return [Stored(entry, origin, definition.staleness(entry) if definition else None) for entry, origin in found]


class Results:
    """A result's `state` is pass, failed, stale, unmeasured or unsupported.

    A timed pass has an `objection` if dispatch would not admit it, however fast it is.
    """

    def __init__(
        self, definition: OpDefinition | None, stored: list[Stored], place: Environment, device_type: str
    ) -> None:
        self._definition, self._place, self._device_type = definition, place, device_type
        self._evidence_of = definition.evidence_from([each[:2] for each in stored]) if definition else None

    def at(self, case: Case | None, planned: Planned | None, found: list[Stored]) -> list[Json]:
        """A stale result is left out once it has been measured again, and so is a pass that was repeated."""
        results = [self._recorded(each, case, bool(planned and planned.timed)) for each in found]
        results = list({(result["impl"], result["source"], result["state"]): result for result in results}.values())
        fresh = {result["impl"] for result in results if result["state"] != "stale"}
        results = [result for result in results if result["state"] != "stale" or result["impl"] not in fresh]
        if self._definition and planned:
            recorded = {each.entry.impl for each in found}
            for name, impl in self._definition.implementations.items():
                # The reference is what checks compare with, so it is only ever timed.
                if name not in recorded and (planned.timed or name != REFERENCE):
                    results.append(self._missing(impl, planned.case))
        return results

    def choice(self, case: Case, lean: bool) -> str:
        """What dispatch runs on that device, once every library is installed."""
        assert self._definition and self._evidence_of
        call = Position(self._definition.spec, case)
        able = [impl for impl in self._definition.implementations.values() if not impl.objections(case)]
        candidates = [assess_on(self._evidence_of, impl, call, self._place, deterministic=False) for impl in able]
        return ranked(candidates, Criteria(lean=lean))[0].impl.name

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
        if stored.stale and not self._stands(entry):
            return result | {"state": "stale", "reason": stored.stale}
        if entry.status != "pass":
            what = "breach of contract" if entry.breach else _STATUSES.get(entry.status, entry.status)
            state = "failed" if entry.status in FAILURES else "unmeasured"
            return result | {"state": state, "reason": f"{what}: {entry.reason}"}
        if not (figures := _figures(entry)):
            lacking = {"state": "unmeasured", "reason": "passed, but is not timed"}
            return result | (lacking if should_be_timed else {"state": "pass"})
        return result | {"state": "pass", "objection": self._objection(entry, case)} | figures

    def _stands(self, entry: Entry) -> bool:
        failures = self._evidence_of(entry.impl).on(self._place).failures if self._evidence_of else []
        return any(each.entry is entry for each in failures)

    def _objection(self, entry: Entry, case: Case | None) -> str:
        return admit(self._evidence_of(entry.impl), case, self._place).objection if self._evidence_of and case else ""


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
