"""Declares `popcorn view`."""

import argparse

from popcorn.bench.arguments import Commands, path
from popcorn.bench.terminal import Exit


def _view(args: argparse.Namespace) -> Exit:
    from popcorn.bench.explorer import page

    return page.run(args)


def add_commands(command: Commands) -> None:
    sub = command("view", _view, "write a page that explores the shipped and local evidence, offline", ops=True)
    sub.add_argument("--out", type=path, required=True, metavar="FILE", help="the HTML file to write")
