"""Declares `popcorn new op` and `popcorn new backend`."""

import argparse

from popcorn.bench.arguments import Commands, path
from popcorn.bench.terminal import Exit


def _new(args: argparse.Namespace) -> Exit:
    from popcorn.bench.scaffold import new_files

    return new_files.run(args)


def add_commands(command: Commands) -> None:
    kind = Commands(command("new", _new, "start an op or a backend in a checkout of Popcorn"))
    op = kind("op", _new, "write a working op and its test, for you to change")
    op.add_argument("--family", default="activation", help="a folder of kernels/popcorn/kernels (default: %(default)s)")
    backend = kind("backend", _new, "write a working backend with its lock file and test, and add it to the build")
    for name, sub in (("op", op), ("backend", backend)):
        sub.set_defaults(kind=name)
        sub.add_argument("name", metavar="NAME", help="lower-case letters, digits and underscores")
        about = "the checkout's top folder (default: the one that holds the working directory)"
        sub.add_argument("--checkout", type=path, metavar="DIR", help=about)
