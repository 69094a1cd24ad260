"""The parts from which each command declares its arguments."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from popcorn.bench.terminal import brief

CASE_SECONDS = 300.0
EXIT_CODES = """exit codes:
  0 done   1 a case failed, or a cache does not match its records   2 wrong usage
  3 cannot run here   4 evidence is stale   130 interrupted"""
_RAW = argparse.RawDescriptionHelpFormatter


def _positive(kind: Callable[[str], Any], name: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if 0 < (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected a positive {name}, got {text!r}")

    return parse


count, seconds = _positive(int, "whole number"), _positive(float, "number of seconds")


def path(text: str) -> Path:
    return Path(text).expanduser()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(brief(message))


def new_parser(program: str, description: str | None, exit_codes: str = EXIT_CODES) -> argparse.ArgumentParser:
    return _Parser(program, description=description, epilog=exit_codes, formatter_class=_RAW)


class Commands:
    """Calling it adds a command to the parser. `run` takes the parsed arguments and returns the exit code."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser, self._epilog = parser, parser.epilog
        self._summaries: dict[str, str] = {}
        self._commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def list_in_groups(self, groups: Mapping[str, Sequence[str]], rest: str) -> None:
        """argparse has one list, in the order of declaration. The commands in no group come last, under `rest`."""
        named = {name for names in groups.values() for name in names}
        self._commands.help = argparse.SUPPRESS
        self._parser.usage = "%(prog)s [-h] [--version] COMMAND ..."
        sections = [self._parser.description or ""]
        for title, names in {**groups, rest: [name for name in self._summaries if name not in named]}.items():
            sections.append("\n".join([f"{title}:", *(f"  {name:<9}{self._summaries[name]}" for name in names)]))
        self._parser.description = "\n\n".join(sections)

    def __call__(
        self, name: str, run: Callable[[argparse.Namespace], int], summary: str, ops: bool = False, device: bool = False
    ) -> argparse.ArgumentParser:
        sub = self._commands.add_parser(
            name, help=summary, description=summary, epilog=self._epilog, formatter_class=_RAW
        )
        sub.set_defaults(run=run)
        self._summaries[name] = summary
        if ops:
            sub.add_argument("ops", nargs="*", metavar="OPS", help="op names (default: all)")
        if device:
            sub.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
        about = "first import a module or .py file that registers your ops or implementations"
        sub.add_argument("--import", dest="modules", action="append", default=[], metavar="MODULE", help=about)
        return sub
