"""What the pool is given to measure, and what passes between it and its workers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from popcorn.declare.plan import Planned
from popcorn.evidence.record import Record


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
