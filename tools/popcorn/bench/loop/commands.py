"""The loop's command line, which is both `python -m popcorn.bench.loop` and `popcorn loop`."""

import argparse
import importlib
from collections.abc import Callable, Sequence

from popcorn.bench import cli, loop
from popcorn.bench.arguments import CASE_SECONDS, Commands, count, new_parser, path, seconds

DEFAULT_ROUNDS = 5
_MOST_CASES = 16
EXIT_CODES = """exit codes:
  0 done, or kept   1 wrong   2 wrong usage   3 cannot run here, or another loop is at work
  5 not faster (run: nothing was kept)   6 unchanged   7 crashed   8 hung   130 interrupted"""


def _later(module: str, function: str) -> Callable[[argparse.Namespace], int]:
    """Every `popcorn` command imports this file, and most need none of the loop."""
    return lambda args: int(getattr(importlib.import_module(f"{loop.__name__}.{module}"), function)(args))


def add_commands(command: Commands) -> None:
    parser = command("loop", lambda args: 0, "optimise a kernel: edit, evaluate, keep or revert")
    parser.epilog = EXIT_CODES
    _declare(Commands(parser))


def main(argv: Sequence[str] | None = None) -> int:
    parser = new_parser("python -m popcorn.bench.loop", loop.__doc__, EXIT_CODES)
    _declare(Commands(parser))
    return cli.run_command(parser, argv)


def _declare(command: Commands) -> None:
    targets = command("targets", _later("targets", "run"), "rank ops by the time there is to gain", ops=True)
    targets.add_argument("--workload", type=path, metavar="FILE", help="weigh by the calls in FILE, a trace's")
    targets.add_argument("--on", metavar="MODEL", help="use this device's records, like H200 or cpu")

    start = command("start", _later("starter", "run"), "write a first candidate to edit")
    about = "Popcorn's own kernel, or the reference (default: the kernel, if the op has one)"
    start.add_argument("--from", dest="origin", choices=["popcorn", "torch"], help=about)

    attempt = command("try", _later("attempts", "run"), "judge and time a candidate; keep it if it wins", device=True)
    attempt.add_argument("--revert", action="store_true", help="after a rejection, put the best back in FILE")
    attempt.add_argument("--again", action="store_true", help="evaluate even code that was rejected before")

    status = command("status", _later("report", "status"), "show the attempts so far", ops=True)

    run = command("run", _later("agent", "run"), "repeat: call your command to edit, try, revert", device=True)
    run.add_argument("--agent", required=True, metavar="COMMAND", help="a shell command that edits $POPCORN_LOOP_FILE")
    about = f"at most N edits (default: {DEFAULT_ROUNDS}, unless there is a budget)"
    run.add_argument("--rounds", type=count, metavar="N", help=about)
    run.add_argument("--budget", type=seconds, metavar="SECONDS", help="stop after this long, even in mid-round")

    profile = command("profile", _later("profiling", "run"), "show the kernels of one call, with times", device=True)
    which = profile.add_mutually_exclusive_group()
    which.add_argument("--impl", type=path, metavar="FILE", help="this candidate (default: the incumbent)")
    which.add_argument("--backend", metavar="B", help="this implementation")
    profile.add_argument("--no-ncu", action="store_true", help="use torch's profiler even if Nsight Compute is there")

    for sub in (start, attempt, run, profile):
        sub.add_argument("op", metavar="OP")
    for sub in (start, attempt, run):
        sub.add_argument("--impl", type=path, required=True, metavar="FILE", help="the candidate, a Python file")
    for sub in (attempt, run, profile):
        sub.add_argument("--workload", type=path, metavar="FILE", help="time the op's cases in FILE, not its own")
        about = "of the workload's cases, only the N most called (default: %(default)s)"
        sub.add_argument("--limit", type=count, default=_MOST_CASES, metavar="N", help=about)
        about = "for one case (default: %(default)g)"
        sub.add_argument("--timeout", type=seconds, default=CASE_SECONDS, metavar="SECONDS", help=about)
    for sub in (targets, attempt, status, run, profile):
        sub.add_argument("--json", action="store_true", help="print JSON, not a table")
