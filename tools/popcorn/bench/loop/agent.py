"""`run`: repeats the loop, with the user's own command making each edit."""

import argparse
import itertools
import json
import logging
import math
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from popcorn.bench.loop import report
from popcorn.bench.loop.attempts import Loop
from popcorn.bench.loop.child import OutOfTime
from popcorn.bench.loop.commands import DEFAULT_ROUNDS
from popcorn.bench.loop.groups import ending, process_group
from popcorn.bench.loop.history import EXIT_CODES, Attempt
from popcorn.bench.loop.sources import Sources
from popcorn.bench.terminal import CommandError, Exit, printable

_log = logging.getLogger(__name__)
# With only a budget, a command that has stopped editing would be called as fast as it returns.
_MOST_IDLE_ROUNDS = 3
_STANDARD_ERROR = 2
_PROMPT = """\
Make {file} a faster implementation of the PyTorch op {signature} on {device}.
It computes: {formula}
Edit only that file and the files beside it that it imports. Make one change, then exit. The change is checked against
the op's reference, with gradients and unusual inputs, and timed. It is kept only if it is right and faster than the
best so far, and is reverted otherwise.

It is timed at:
{cases}

The latest attempts, oldest first:
{attempts}

The last verdict, with each case's times, the saved code and the path of its output, is in {verdict}.
"""
_ATTEMPTS_IN_PROMPT = 10


class _Session:
    def __init__(self, loop: Loop, file: Path, command: str) -> None:
        self._loop, self._file, self._command = loop, file, command
        self._first = loop.read(file)
        self.kept = False

    def begin(self) -> None:
        """The file as it stands gets a verdict too, so that no edit replaces something better."""
        kept = self._loop.kept_in(self._file)
        if self._loop.earlier(self._first) is None or (kept and kept.code != self._first.code):
            self._settle(self._first)

    def play(self, number: int) -> Attempt:
        before = self._loop.read(self._file)
        try:
            self._call_agent(number)
        except (CommandError, OutOfTime, KeyboardInterrupt):
            if (sources := self._loop.read(self._file)) != before:
                attempt = replace(self._loop.save(self._file, sources), reason="the agent did not finish")
                self._loop.history.write(attempt)
                self._revert(attempt, sources)
            raise
        return self._settle(self._loop.read(self._file))

    def _settle(self, sources: Sources) -> Attempt:
        attempt = self._loop.save(self._file, sources)
        try:
            attempt = self._loop.conclude(attempt, sources)
            _log.info(f"Attempt {attempt.number}, {attempt.outcome}: {attempt.reason}")
        finally:
            if attempt.outcome != "kept":
                self._revert(attempt, sources)
        self.kept |= attempt.outcome == "kept"
        return attempt

    def _revert(self, attempt: Attempt, sources: Sources) -> None:
        self._loop.revert(attempt, sources, self._loop.kept_in(self._file) or self._first)

    def _call_agent(self, number: int) -> None:
        """The shell gets the command as the user typed it. Everything else travels in variables and files."""
        loop = self._loop
        if (left := loop.child.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        _log.info(f"Round {number}")
        with tempfile.TemporaryDirectory(prefix="popcorn-loop-") as folder:
            prompt, verdict = self._brief(Path(folder))
            told = {"OP": loop.op.name, "FILE": self._file, "ROUND": number, "PROMPT": prompt, "VERDICT": verdict}
            variables = os.environ | {f"POPCORN_LOOP_{name}": str(value) for name, value in told.items()}
            shell = ["/bin/sh", "-c", self._command]
            with (
                prompt.open("rb") as text,
                process_group(shell, env=variables, stdin=text, stdout=_STANDARD_ERROR) as agent,
            ):
                try:
                    code = agent.wait(None if left == math.inf else left)
                except subprocess.TimeoutExpired:
                    raise OutOfTime from None
        if code:
            raise CommandError(f"the agent ended with {ending(code)} in round {number}", Exit.CANNOT_RUN)

    def _brief(self, folder: Path) -> tuple[Path, Path]:
        loop, attempts = self._loop, self._loop.history.attempts()
        prompt, verdict = folder / "prompt.txt", folder / "verdict.json"
        verdict.write_text(json.dumps(report.verdict(loop.history, attempts[-1]), indent=1))
        text = _PROMPT.format(
            file=self._file,
            signature=loop.op.spec.describe(),
            device=loop.place,
            formula=loop.op.spec.formula or loop.op.reference.__doc__ or "what the op's reference does",
            cases="\n".join(f"- {each.case}" for each in loop.timed),
            attempts="\n".join(f"- {a.number}, {a.outcome}: {a.reason}" for a in attempts[-_ATTEMPTS_IN_PROMPT:]),
            verdict=verdict,
        )
        prompt.write_text(printable(text), encoding="utf-8")
        return prompt, verdict


def run(args: argparse.Namespace) -> int:
    if not args.agent.strip():
        raise CommandError("--agent: expected a shell command")
    loop = Loop(args, time.monotonic() + (args.budget or math.inf))
    file = loop.candidate_file(args.impl)
    rounds = args.rounds or (None if args.budget else DEFAULT_ROUNDS)
    with loop.history.locked():
        session, idle = _Session(loop, file, args.agent), 0
        try:
            session.begin()
            for number in itertools.islice(itertools.count(1), rounds):
                idle = idle + 1 if session.play(number).outcome == "unchanged" else 0
                if rounds is None and idle == _MOST_IDLE_ROUNDS:
                    _log.info(f"Stopped: the agent made nothing new in {idle} rounds.")
                    break
        except OutOfTime:
            _log.info(f"Stopped: the budget of {args.budget:g} s is spent.")
        (report.print_json if args.json else report.show_summary)(report.summary(loop.history))
    return EXIT_CODES["kept" if session.kept else "not faster"]
