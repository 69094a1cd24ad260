"""What the pool is given to measure, and what passes between it and its workers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from popcorn.declare.case import Case, dtype_named
from popcorn.declare.plan import Planned
from popcorn.declare.spec import OpSpec
from popcorn.evidence.record import Record
from popcorn.measure.probe import WHOLE_LIMIT

FIRST_USE_SWITCH = "POPCORN_CHECK_ON_FIRST_USE"


@dataclass(frozen=True)
class Task:
    """`memory` estimates the bytes that it needs on the device. `untuned` names a package that must not search."""

    op: str
    impl: str
    planned: Planned
    memory: int
    untuned: str | None = None


@dataclass
class Job:
    """Tasks that share compiled kernels. One worker checks them all, then times them side by side."""

    priority: tuple[int, ...]
    tasks: list[Task] = field(default_factory=list)


class Order(NamedTuple):
    """Check `task`; or with `passed`, time it."""

    task: Task
    passed: Record | None = None


class Reply(NamedTuple):
    """With `spent`, the worker must be replaced. `problem` is why nothing could be recorded."""

    record: Record | None = None
    spent: bool = False
    problem: str = ""


def memory_for(spec: OpSpec, case: Case) -> tuple[int, int]:
    """For a kernel and for the reference: inputs, guarded copies, results, temporaries and the judge's float64 work."""
    counts = spec.element_counts(case)
    size = dtype_named(next(iter(case.dtypes.values()))).itemsize
    copies = sum(counts) * size * (6 if case.grad else 3)
    sampled = sum(min(count, WHOLE_LIMIT) for count in counts)
    whole = sum(count for count, p in zip(counts, spec.present(case), strict=False) if not spec.has_length(p))
    judging = 64 * sampled + 32 * whole
    return copies + judging, 2 * copies + judging
