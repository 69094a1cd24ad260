"""Parses the command line, and turns errors into messages and exit codes."""

import argparse
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence

import popcorn
from popcorn.bench import choices, merge, reports
from popcorn.bench.arguments import Commands, new_parser, path, seconds
from popcorn.bench.cluster.plan_arguments import add_plan_arguments
from popcorn.bench.cluster.shards import Shard
from popcorn.bench.terminal import CommandError, Exit, brief, say, showing_logs
from popcorn.errors import ArgumentError, DeclarationError, FileFormatError, PopcornError
from popcorn.implementations.user_modules import import_modules

_GROUPS = {
    "to use Popcorn": ("info", "list", "explain", "fill", "winners", "view", "pull"),
    "to write a kernel": ("new", "loop"),
}


def _fill(args: argparse.Namespace) -> Exit:
    # It needs POSIX signals and locks, which the other commands do not.
    from popcorn.bench import fill

    return fill.run(args)


def build_parser() -> argparse.ArgumentParser:
    parser = new_parser("popcorn", popcorn.__doc__)
    parser.add_argument("--version", action="version", version=f"popcorn {popcorn.__version__}")
    command = Commands(parser)

    sub = command("fill", _fill, "check and time what this machine has no record of", ops=True)
    add_plan_arguments(sub)
    sub.add_argument("--device", help="cpu, cuda:N, or a list like cuda:0,cuda:2 (default: every visible GPU, if any)")
    sub.add_argument("--shard", type=Shard.parse, metavar="I/N", help="only the I-th of N even parts, from 1/N to N/N")
    sub.add_argument("--force", action="store_true", help="measure again what has a record")
    sub.add_argument("--stale", action="store_true", help="measure only the cases whose records went stale")
    sub.add_argument("--budget", type=seconds, metavar="SECONDS", help="stop after this long; a rerun goes on")
    sub.add_argument("--out", type=path, metavar="DIR", help="fill this folder, not the local cache")

    sub = command("merge", merge.run, "combine folders of results into one dispatch cache")
    sub.add_argument("folders", nargs="*", type=path, metavar="DIR", help="folders that `fill --out` wrote")
    sub.add_argument("--out", type=path, metavar="DIR", help="add to this folder (default: the local cache)")
    sub.add_argument("--check", action="store_true", help="only verify DIR (default: the shipped evidence)")
    sub.add_argument("--prune", action="store_true", help="leave out stale records, but for failures that still stand")

    command("export", reports.export, "print the fresh records, local, pulled and shipped, as JSON Lines", ops=True)
    sub = command(
        "info", reports.info, "show the device, the backends, what will run, and what to do next", device=True
    )
    sub.add_argument("--full", action="store_true", help="show the folders, whole reasons, and each op's records")
    sub = command("list", reports.list_ops, "list the ops, or describe those that are named", ops=True)
    sub.add_argument("--full", action="store_true", help="a table of arguments, formulas and implementations")
    command("winners", choices.winners, "show which implementation wins at each timed size", ops=True, device=True)

    sub = command("explain", choices.explain, "say what a call would run, and why", device=True)
    sub.add_argument("op", metavar="OP")
    sub.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="dims and options, like rows=8 bias=true")
    sub.add_argument("--dtype", help="bf16, fp16 or fp32 (default: bf16 on a GPU, fp32 on a CPU)")
    sub.add_argument("--grad", action="store_true", help="with a backward")

    # Each feature is a subpackage that declares its own commands.
    for feature in pkgutil.iter_modules(popcorn.bench.__path__, "popcorn.bench."):
        if feature.ispkg and importlib.util.find_spec(f"{feature.name}.commands"):
            importlib.import_module(f"{feature.name}.commands").add_commands(command)
    command.list_in_groups(_GROUPS, rest="to maintain the evidence")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(build_parser(), argv)


@showing_logs()
def run_command(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    args, extra = parser.parse_known_args(argv)
    # argparse does not return to a list of names once an option has interrupted it.
    names = next((getattr(args, name) for name in ("ops", "folders", "settings") if hasattr(args, name)), None)
    if extra and (names is None or any(word.startswith("-") for word in extra)):
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if names is not None:
        names += map(path, extra) if hasattr(args, "folders") else extra
    try:
        import_modules(args.modules)
        code = int(args.run(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.OK
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except (PopcornError, OSError) as error:
        say(f"popcorn: error: {brief(error)}", stderr=True)
        if isinstance(error, CommandError):
            return error.code
        return Exit.USAGE if isinstance(error, ArgumentError | DeclarationError | FileFormatError) else Exit.CANNOT_RUN
