"""Runs one job in a subprocess, so that a candidate's crash, hang, exit or printing cannot reach the loop."""

import contextlib
import faulthandler
import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from popcorn.bench.loop.groups import ending, process_group
from popcorn.bench.terminal import CommandError, Exit
from popcorn.evidence.files import write_atomically
from popcorn.implementations.user_modules import import_modules
from popcorn.measure.faults import describe

Answer = TypeVar("Answer")
# A job calls it before each step: with what the step is, and whether it runs the candidate's code.
Announce = Callable[[str, bool], None]

_START_SECONDS = 600.0
_POLL_SECONDS = 0.2
_MOST_OUTPUT_BYTES = 2**16
# Each would make an op's call inside a candidate measure, or write the user's trace.
_SWITCHED_OFF = dict.fromkeys(("POPCORN_VALIDATE", "POPCORN_BENCH", "POPCORN_TRACE"), "")


class CandidateLost(CommandError):
    def __init__(self, outcome: str, reason: str) -> None:
        super().__init__(reason, Exit.FAILED)
        self.outcome = outcome


class OutOfTime(Exception):
    """The run's budget is spent."""


class _Fault(NamedTuple):
    outcome: str
    reason: str


@dataclass(frozen=True)
class Child:
    """`timeout` is for each announced step, and `deadline` a time on the monotonic clock for everything."""

    device: torch.device
    modules: Sequence[str]
    timeout: float
    deadline: float = math.inf

    def call(self, job: Callable[[Announce], Answer], log: Path, launcher: Sequence[str] = ()) -> Answer:
        """Raises CandidateLost for a failure in a step of the candidate's, and CommandError for any other."""
        with tempfile.TemporaryDirectory(prefix="popcorn-loop-") as name:
            folder = Path(name)
            (folder / "job").write_bytes(pickle.dumps(self) + pickle.dumps(job))
            (folder / "steps").touch()
            command = [*launcher, sys.executable, "-uP", "-c", f"from {__name__} import serve; serve()", name]
            variables = os.environ | _SWITCHED_OFF | {"PYTHONPATH": os.pathsep.join(sys.path)}
            try:
                with (
                    log.open("ab") as output,
                    process_group(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as it,
                ):
                    fault = self._wait(it, folder, to_the_end=bool(launcher))
            finally:
                _keep_the_end(log)
            answer: Answer | _Fault = fault or pickle.loads((folder / "answer").read_bytes())
            if not isinstance(answer, _Fault):
                return answer
            steps = (folder / "steps").read_bytes().splitlines()
        step, candidates_own = json.loads(steps[-1]) if steps else ("starting the subprocess", False)
        if candidates_own:
            raise CandidateLost(answer.outcome, f"while {step}: {answer.reason}")
        raise CommandError(f"while {step}: {answer.reason}", Exit.CANNOT_RUN)

    def _wait(self, process: "subprocess.Popen[bytes]", folder: Path, to_the_end: bool) -> _Fault | None:
        """Its exit is awaited only for a launcher's sake, since a candidate's threads could hold that up."""
        announced, allowed, since = 0, _START_SECONDS, time.monotonic()
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
            code, now = process.returncode, time.monotonic()
            if (folder / "answer").exists() and (code is not None or not to_the_end):
                return None
            if code is not None:
                return _Fault("crashed", f"the process ended with {ending(code)}")
            if now > self.deadline:
                raise OutOfTime
            if (size := (folder / "steps").stat().st_size) != announced:
                announced, allowed, since = size, self.timeout, now
            elif now - since > allowed:
                return _Fault("hung", f"no answer in {allowed:g} s")


def _keep_the_end(log: Path) -> None:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _MOST_OUTPUT_BYTES))
        end = file.read(_MOST_OUTPUT_BYTES)
    write_atomically(log, end)


def serve() -> None:
    folder = Path(sys.argv[1])
    faulthandler.enable()
    with (folder / "job").open("rb") as orders, (folder / "steps").open("ab", buffering=0) as steps:
        child: Child = pickle.load(orders)

        def announce(step: str, candidates_own: bool) -> None:
            steps.write(json.dumps([step, candidates_own]).encode() + b"\n")
            # So that the log of a hang shows where it was.
            faulthandler.dump_traceback_later(min(0.95 * child.timeout, 1e6), file=2)

        try:
            import_modules(child.modules)
            if child.device.type == "cuda":
                torch.cuda.set_device(child.device)
            answer = pickle.load(orders)(announce)
        except CommandError as error:
            answer = _Fault("crashed", str(error))
        except BaseException as error:
            traceback.print_exc()
            answer = _Fault("crashed", describe(error))
    write_atomically(folder / "answer", pickle.dumps(answer))
