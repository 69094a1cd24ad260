"""The arguments that `fill` takes, and that `submit` passes on to it."""

import argparse

from popcorn.bench.arguments import CASE_SECONDS, count, path, seconds


def add_plan_arguments(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("--backend", action="append", default=[], metavar="B", help="only B, beside the reference")
    sub.add_argument("--workload", type=path, metavar="FILE", help="exactly the cases in FILE, which a trace wrote")
    sub.add_argument("--limit", type=count, metavar="N", help="only each op's N most useful cases")
    about = "skip FLA's search for the best tiles even under POPCORN_AUTOTUNE=1; the records say so"
    sub.add_argument("--untuned", action="store_true", help=about)
    about = "worker processes for each device (default: one a core, at most 16)"
    sub.add_argument("--workers", type=count, metavar="N", help=about)
    about = "for one case (default: %(default)g)"
    sub.add_argument("--timeout", type=seconds, default=CASE_SECONDS, metavar="SECONDS", help=about)
