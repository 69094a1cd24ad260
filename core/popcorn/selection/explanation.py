"""Why a call runs what it runs."""

from dataclasses import dataclass

from popcorn.declare.case import Case
from popcorn.evidence.findings import Finding
from popcorn.evidence.record import REFERENCE
from popcorn.selection.candidates import Candidate
from popcorn.selection.objective import NEAR_TIE


@dataclass(frozen=True)
class Explanation:
    """`candidates` has the ones that are in first, best first. Print it to read the reasons.

    `nominee` is checked on first use, and then runs in place of `backend` if it passes.
    """

    op: str
    backend: str
    case: Case | None
    device: str
    candidates: tuple[Candidate, ...] = ()
    notes: tuple[str, ...] = ()
    nominee: str | None = None

    def __repr__(self) -> str:
        lines = [f"{self.op}{self.case or ''} on {self.device} runs {self.backend}"]
        width = max((len(each.impl.name) for each in self.candidates), default=0)
        for each in self.candidates:
            mark = "*" if each.impl.name == self.backend else " "
            lines.append(f"{mark} {each.impl.name:<{width}}  {self._outcome(each)}")
            lines += [f"  {'':<{width}}    {line}" for line in _evidence_lines(each)]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes)])

    def _outcome(self, candidate: Candidate) -> str:
        winner = next((each for each in self.candidates if each.impl.name == self.backend), None)
        relative = f"{candidate.cost:.2f}x the reference's cost"
        if candidate.impl.name == REFERENCE and candidate.cost == 1.0:
            relative = "the reference"
        elif candidate.cost == 0:
            relative = "not timed, but the reference only emulates it"
        if candidate.memory != 1.0:
            relative += f", {candidate.memory:.2f}x its memory"
        if candidate.objection:
            return f"{'forced' if candidate is winner else 'out'}: {candidate.objection}"
        if candidate is winner:
            return f"chosen: {relative}"
        if winner is None or winner is not self.candidates[0]:
            return f"not asked for: {relative}"
        if candidate.cost < winner.cost:
            return f"lost {'a near-tie ' * (winner.cost <= NEAR_TIE * candidate.cost)}on memory: {relative}"
        return f"slower: {relative}"


def _evidence_lines(candidate: Candidate) -> list[str]:
    lines = []
    if candidate.admitted_by:
        lines.append(f"passed at {_where(candidate.admitted_by)}")
    if candidate.timed_by and (timing := candidate.timed_by.entry.timing):
        busy = "" if timing.busy_us is None else f" host, {timing.busy_us:.1f} us GPU"
        memory = "" if timing.peak_bytes is None else f", {timing.peak_bytes / 2**20:.1f} MiB"
        lines.append(f"{timing.host_us:.1f} us{busy}{memory} at {_where(candidate.timed_by)}")
    return lines


def _where(evidence: Finding) -> str:
    origin: str = evidence.origin
    if evidence.stale:
        origin += f", a hint: since then {evidence.stale}"
    if evidence.remoteness:
        origin += f", carried over from {evidence.entry.environment}"
    return f"{Case(evidence.entry.dims, {}, {}).size_label()} ({origin})"


def caveats(winner: Candidate, case: Case) -> list[str]:
    """Where the evidence behind a choice is not from this very call."""
    used = [evidence for evidence in (winner.admitted_by, winner.timed_by) if evidence is not None]
    if winner.impl.name == REFERENCE or not used:
        return []
    notes = []
    if carried := next((evidence for evidence in used if evidence.remoteness), None):
        library = f", library {carried.entry.library}" if carried.entry.library else ""
        notes.append(f"its evidence is carried over from {carried.entry.environment}{library}")
    if all(evidence.entry.dims != case.dims for evidence in used):
        notes.append(f"this shape is unmeasured; the nearest is {Case(used[-1].entry.dims, {}, {}).size_label()}")
    return notes
