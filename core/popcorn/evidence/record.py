"""One implementation, one case, one environment: what happened."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from popcorn.declare.case import Case
from popcorn.evidence.environment import Environment
from popcorn.evidence.field_types import Value, well_typed

FORMAT_VERSION = 1
# Raise it when a change to the judge could turn an old pass into a failure.
JUDGE_VERSION = 1
REFERENCE = "torch"

Status = Literal["pass", "fail", "crash", "timeout", "oom", "skip"]
FAILURES = ("fail", "crash", "timeout")
# How a reason names a gradient. A failure that names none is taken for a wrong output.
GRADIENT_OF = "the gradient of"
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\":]+)+[/\\]")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f]")
_LONGEST_REASON = 300


def scrub(reason: str) -> str:
    """One line with no folder names, because records are shared."""
    return " ".join(_FOLDERS.sub("", _TERMINAL_CODES.sub("", reason)).split())[:_LONGEST_REASON]


class Deviation(NamedTuple):
    """The measure on which one output or gradient came closest to its budget, or went furthest past it."""

    tensor: str
    trial: str
    measure: str
    error: float
    budget: float


class Timing(NamedTuple):
    """Medians and interquartile ranges of one call, with its backward if the case has one. A CPU has no busy time."""

    host_us: float
    host_spread_us: float
    busy_us: float | None = None
    busy_spread_us: float | None = None
    peak_bytes: int | None = None
    held_bytes: int | None = None

    @property
    def wall_us(self) -> float:
        return max(self.host_us, self.busy_us or 0.0)


class Fingerprints(NamedTuple):
    reference: str
    impl: str
    judge: int = JUDGE_VERSION


class Size(NamedTuple):
    """What selection needs to know of a case's shape without the op's declaration."""

    shape_class: str
    tokens: int
    elements: int
    huge: bool


@dataclass(frozen=True)
class Record:
    op: str
    impl: str
    case: Case
    kind: str
    size: Size
    environment: Environment
    library: str
    fingerprints: Fingerprints
    created_ns: int
    status: Status
    reason: str = ""
    thorough: bool = False
    breach: bool = False
    deviations: tuple[Deviation, ...] = ()
    first_call_s: float | None = None
    timing: Timing | None = None
    # Whether several runs gave the same bits. None if that was not tried.
    repeats: bool | None = None

    @property
    def device(self) -> str:
        return self.environment.device

    def __repr__(self) -> str:
        timed = f", {self.timing.wall_us:.1f} us" if self.timing else ""
        reason = f": {self.reason}" if self.reason else ""
        return f"<{self.status} {self.op}[{self.impl}]{self.case} on {self.device}{timed}{reason}>"

    def slot(self) -> tuple[Any, ...]:
        """Records in one slot are repeated measurements of the same thing."""
        dims = tuple(self.case.dims.items())
        return (self.op, self.environment, self.kind, dims, self.impl, self.library, self.fingerprints)

    def to_row(self) -> dict[str, Any]:
        case = self.case
        return {
            "op": self.op,
            "impl": self.impl,
            "status": self.status,
            "reason": self.reason,
            **self.environment._asdict(),
            "library": self.library,
            "dims": case.dims,
            "dtypes": case.dtypes,
            "options": {name: json.dumps(value, default=repr) for name, value in case.options.items()},
            "grad": list(case.grad),
            "autocast": case.autocast,
            "kind": self.kind,
            **self.size._asdict(),
            "thorough": self.thorough,
            "breach": self.breach,
            "deviations": [deviation._asdict() for deviation in self.deviations],
            "first_call_s": self.first_call_s,
            **(self.timing._asdict() if self.timing else dict.fromkeys(Timing._fields)),
            "reference_fingerprint": self.fingerprints.reference,
            "impl_fingerprint": self.fingerprints.impl,
            "judge_version": self.fingerprints.judge,
            "created_ns": self.created_ns,
            "repeats": self.repeats,
        }

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Record":
        options = {name: json.loads(text) for name, text in dict(row["options"]).items()}
        return cls(
            case=Case(dict(row["dims"]), dict(row["dtypes"]), options, tuple(row["grad"]), row["autocast"]),
            size=Size(*(row[name] for name in Size._fields)),
            environment=Environment(*(row[name] for name in Environment._fields)),
            fingerprints=Fingerprints(row["reference_fingerprint"], row["impl_fingerprint"], row["judge_version"]),
            deviations=tuple(Deviation(**deviation) for deviation in row["deviations"]),
            timing=None if row["host_us"] is None else Timing(*(row[name] for name in Timing._fields)),
            repeats=row.get("repeats"),
            **{name: row[name] for name in _PLAIN_FIELDS},
        )


_PLAIN_FIELDS = (
    "op",
    "impl",
    "kind",
    "library",
    "created_ns",
    "status",
    "reason",
    "thorough",
    "breach",
    "first_call_s",
)


def usable(stored: Value) -> Value:
    """Raises unless dispatch can compute with this record or cache entry."""
    fields: Any = well_typed(stored)
    if not (fields.kind.strip() and math.isfinite(sum(filter(None, fields.timing or ())))):
        raise ValueError("it has no kind, or a timing that is no number")
    return stored


def distinct(records: Iterable[Record]) -> list[Record]:
    """Each run once, in an order that does not depend on the input's.

    A case is stored when it is checked and again when it is timed, under one `created_ns`; the timed copy stands.
    """
    ordered = sorted(records, key=lambda r: (r.slot(), r.created_ns, r.timing is not None, repr(r.to_row())))
    return list({(record.slot(), record.created_ns): record for record in ordered}.values())
