"""`try`: one turn of the loop."""

import argparse
import functools
import inspect
import logging
import math
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import popcorn
from popcorn import Op
from popcorn.bench.lookup import device_named, ops_named
from popcorn.bench.loop import report
from popcorn.bench.loop.child import CandidateLost, Child
from popcorn.bench.loop.contenders import Saved
from popcorn.bench.loop.evaluation import Order, Timed, evaluate
from popcorn.bench.loop.history import EXIT_CODES, Attempt, History, basis_of
from popcorn.bench.loop.sources import Sources
from popcorn.bench.terminal import CommandError, Exit
from popcorn.declare.plan import plan
from popcorn.evidence.environment import environment_of
from popcorn.evidence.fingerprints.released.syntax import digest
from popcorn.evidence.store import local_store
from popcorn.workload.items import read_workload

_log = logging.getLogger(__name__)


def one_op(name: str) -> Op:
    if len(ops := ops_named([name])) != 1:
        raise CommandError(f"expected one op's name, got {name!r}")
    return ops[0]


class Loop:
    """One op on one device, with the cases that the command line chose."""

    def __init__(self, args: argparse.Namespace, deadline: float = math.inf) -> None:
        self.op, self.device = one_op(args.op), device_named(args.device)
        self.place, self.basis = environment_of(self.device), basis_of(self.op)
        self.history = History.of(self.op.name, self.place.model)
        self.child = Child(self.device, args.modules, args.timeout, deadline)
        self.timed = self._workload(args.workload)[: args.limit] if args.workload else self._own_cases()
        self._conditions = digest([repr(self.place), repr(self.timed)])
        self._reference_file = Path(inspect.getfile(inspect.unwrap(self.op.reference))).resolve()

    def _workload(self, path: Path) -> list[Timed]:
        if timed := [Timed(item.case, item.calls) for item in read_workload(path) if item.op == self.op.name]:
            return timed
        raise CommandError(f"{path} has no case of {self.op.name}")

    def _own_cases(self) -> list[Timed]:
        """The first model's sizes; or the small check cases, if none of those fits this device."""
        timed = [item for item in plan(self.op.spec, self.device.type) if item.timed and item.tier == 0]
        if timed := [item for item in timed if not item.thorough] or timed:
            return [Timed(item.case) for item in timed]
        raise CommandError(f"{self.op.name} has no case of its own to time: pass --workload")

    def candidate_file(self, given: Path) -> Path:
        file, remedy = given.resolve(), f"`popcorn loop start {self.op.name} --impl FILE` writes a candidate"
        if not file.is_file():
            raise CommandError(f"--impl {given}: no such file; {remedy}")
        if file.suffix != ".py":
            raise CommandError(f"--impl {given}: expected a Python file, ending in .py")
        if file == self._reference_file or any(file.is_relative_to(Path(each).resolve()) for each in popcorn.__path__):
            raise CommandError(f"--impl {given}: editing this file would change what it is compared with; {remedy}")
        return file

    def read(self, file: Path) -> Sources:
        return Sources.read(file, leave_out=self._reference_file)

    def best(self) -> Attempt | None:
        return self.history.best(self.basis)

    def sources_of(self, attempt: Attempt) -> Sources:
        saved = self.history.saved(attempt)
        if (sources := Sources.read(saved)).code != attempt.code:
            remedy = f"undo that, or delete {self.history.folder_of(attempt.number)} to go on without it"
            raise CommandError(f"{saved.parent} was changed after it was judged: {remedy}", Exit.CANNOT_RUN)
        return sources

    def incumbent(self) -> Saved | None:
        if (best := self.best()) is None:
            return None
        self.sources_of(best)
        return Saved(f"attempt {best.number}", self.history.saved(best), Path(best.file).parent)

    def earlier(self, sources: Sources, again: bool = False) -> Attempt | None:
        """The verdict that this code already has. Trying it until the noise is kind must not get it kept."""
        code, best = sources.code, self.best()
        if best is not None and best.code == code:
            return best
        judged = [each for each in self.history.attempts() if each.outcome not in ("unfinished", "unchanged")]
        wanted = (code, self.basis, self._conditions)
        same = [each for each in judged if (each.code, each.basis, each.conditions) == wanted]
        return same[-1] if same and not again else None

    def save(self, file: Path, sources: Sources) -> Attempt:
        """Before anything else happens, so that no ending can lose the edit."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        where = (self.op.name, self.place.model, str(file))
        attempt = Attempt(self.history.next_number(), *where, started, sources.code, self.basis, self._conditions)
        sources.write(self.history.saved(attempt).parent)
        self.history.write(attempt)
        return attempt

    def conclude(self, attempt: Attempt, sources: Sources, again: bool = False) -> Attempt:
        try:
            attempt = self._verdict(attempt, sources, again)
        except CandidateLost as lost:
            attempt = replace(attempt, outcome=lost.outcome, reason=str(lost))
        except CommandError as error:
            self.history.write(replace(attempt, reason=str(error)))
            raise CommandError(f"{error} (see {self.history.folder_of(attempt.number)})", error.code) from error
        self.history.write(attempt)
        return attempt

    def _verdict(self, attempt: Attempt, sources: Sources, again: bool) -> Attempt:
        if fault := sources.fault():
            return replace(attempt, outcome="crashed", reason=fault)
        if earlier := self.earlier(sources, again):
            reason = f"the same code as attempt {earlier.number} ({earlier.outcome}: {earlier.reason})"
            return replace(attempt, outcome="unchanged", reason=reason)
        candidate = Saved("the candidate", self.history.saved(attempt), Path(attempt.file).parent)
        order = Order(self.op.name, self.basis, self.device, self.timed, candidate, self.incumbent())
        _log.info(f"Judging attempt {attempt.number} at {self.op.name} on {self.place}")
        finding = self.child.call(functools.partial(evaluate, order), self.history.log(attempt))
        local_store().append(finding.records)
        return replace(attempt, **finding.verdict)

    def kept_in(self, file: Path) -> Sources | None:
        """The best so far, if it came from this file."""
        best = self.best()
        return self.sources_of(best) if best is not None and best.file == str(file) else None

    def revert(self, attempt: Attempt, rejected: Sources, to: Sources) -> None:
        """An edit to comments alone is left in place."""
        folder = self.history.folder_of(attempt.number)
        if rejected.code != to.code and to.restore(Path(attempt.file).parent, rejected, folder / "overwritten"):
            _log.info(f"Reverted {attempt.file}. The edit is saved in {folder}")


def run(args: argparse.Namespace) -> int:
    loop = Loop(args)
    file = loop.candidate_file(args.impl)
    with loop.history.locked():
        sources = loop.read(file)
        attempt = loop.conclude(loop.save(file, sources), sources, args.again)
        if args.revert and attempt.outcome != "kept":
            if kept := loop.kept_in(file):
                loop.revert(attempt, sources, kept)
            else:
                _log.info(f"The best so far is not from {file}, so that is left as it is.")
        report.show_attempt(loop.history, attempt, args.json)
    return EXIT_CODES[attempt.outcome]
