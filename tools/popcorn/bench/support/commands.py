"""Declares `popcorn matrix`."""

import argparse

from popcorn.bench.arguments import Commands, path
from popcorn.bench.terminal import Exit


def _matrix(args: argparse.Namespace) -> Exit:
    from popcorn.bench.support import documents

    return documents.run(args)


def add_commands(command: Commands) -> None:
    sub = command("matrix", _matrix, "show each op's support by backend, from the shipped GPU records")
    action = sub.add_mutually_exclusive_group()
    about = "rewrite docs/support.md and the README's counts in the checkout DIR"
    action.add_argument("--write", type=path, metavar="DIR", help=about)
    action.add_argument("--check", type=path, metavar="DIR", help="only verify that those are current")
