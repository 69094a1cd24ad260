"""The attempts at one op on one device model. Each is a folder: its code, its verdict and its output."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from popcorn import Op
from popcorn.bench.terminal import CommandError, Exit
from popcorn.evidence.field_types import DAMAGE, well_typed
from popcorn.evidence.files import write_atomically
from popcorn.evidence.record import JUDGE_VERSION
from popcorn.evidence.store import local_root

FORMAT = 1
EXIT_CODES = {"kept": 0, "wrong": 1, "unfinished": 3, "not faster": 5, "unchanged": 6, "crashed": 7, "hung": 8}


@dataclass(frozen=True)
class Attempt:
    """`code`, `basis` and `conditions` stand for the sources, for what judged them, and for where and on what cases.

    `name` is the one under which a kept candidate's records are stored.
    """

    number: int
    op: str
    device: str
    file: str
    started: str
    code: str
    basis: str
    conditions: str
    outcome: str = "unfinished"
    reason: str = "it is still running, or was stopped"
    name: str | None = None
    passed: int = 0
    left_out: int = 0
    speedup: float | None = None
    noise: float | None = None
    cases: list[dict[str, Any]] = field(default_factory=list)


def basis_of(op: Op) -> str:
    return f"{op.definition.reference_fingerprint}-{JUDGE_VERSION}"


def root() -> Path:
    return Path(local_root(), "loop").absolute()


class History:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def of(op: str, model: str) -> "History":
        return History(root() / op / re.sub(r"\W+", "-", model.lower()).strip("-"))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock if its holder is killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.folder / "lock").acquire(blocking=False)
        except Timeout:
            message = f"another loop is at work on {self.folder.parent.name}, in {self.folder}: wait for it to end"
            raise CommandError(message, Exit.CANNOT_RUN) from None
        with held:
            yield

    def attempts(self) -> list[Attempt]:
        verdicts = (self.folder_of(number) / "attempt.json" for number in self._numbers())
        return [_read(path) for path in verdicts if path.exists()]

    def best(self, basis: str | None) -> Attempt | None:
        """Each kept attempt beat the one before it. One that another reference or judge passed is no longer proven."""
        kept = [each for each in self.attempts() if each.outcome == "kept" and basis in (None, each.basis)]
        return kept[-1] if kept else None

    def next_number(self) -> int:
        return max(self._numbers(), default=0) + 1

    def write(self, attempt: Attempt) -> None:
        content = json.dumps({"format": FORMAT, **dataclasses.asdict(attempt)}, indent=1)
        write_atomically(self.folder_of(attempt.number) / "attempt.json", content.encode())

    def folder_of(self, number: int) -> Path:
        return self.folder / f"{number:04}"

    def saved(self, attempt: Attempt) -> Path:
        return self.folder_of(attempt.number) / "code" / Path(attempt.file).name

    def log(self, attempt: Attempt) -> Path:
        return self.folder_of(attempt.number) / "output.txt"

    def _numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("[0-9]*") if path.name.isdecimal())


def _read(path: Path) -> Attempt:
    try:
        fields = dict(json.loads(path.read_bytes()))
        if fields.pop("format") > FORMAT:
            raise CommandError(f"{path} has a newer format: upgrade popcorn-dispatch", Exit.CANNOT_RUN)
        if fields["outcome"] not in EXIT_CODES:
            raise ValueError(fields["outcome"])
        return well_typed(Attempt(**fields))
    except DAMAGE as error:
        raise CommandError(f"{path} is damaged: delete it to go on without that attempt", Exit.CANNOT_RUN) from error
