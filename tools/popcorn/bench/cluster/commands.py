"""Declares `submit`. Its code, and submitit, load only when it runs."""

import argparse
import re

from popcorn.bench.arguments import Commands, count, path
from popcorn.bench.cluster.plan_arguments import add_plan_arguments
from popcorn.bench.cluster.shards import Shard
from popcorn.bench.terminal import Exit


def _submit(args: argparse.Namespace) -> Exit:
    from popcorn.bench.cluster import submit

    return submit.run(args)


def _sbatch_option(text: str) -> tuple[str, str | bool]:
    if not (found := re.fullmatch(r"-*([a-z][a-z_-]*)(?:=(.+))?", text)) or not text.isprintable():
        raise argparse.ArgumentTypeError(f"expected an sbatch option like mem=64G or exclusive, got {text!r}")
    return found[1].replace("_", "-"), found[2] or True


def add_commands(command: Commands) -> None:
    sub = command("submit", _submit, "run the shards of a fill as a Slurm array, then merge them", ops=True)
    add_plan_arguments(sub)
    sub.add_argument("--shards", type=count, metavar="N", help="how many jobs to split the plan into")
    sub.add_argument("--device", choices=["cpu", "cuda"], help="(default: cuda, if the cluster has GPUs)")
    sub.add_argument("--dir", type=path, help="for logs and results; every node must see it (default: in the cache)")
    sub.add_argument("--out", type=path, metavar="DIR", help="merge into this folder, not the local cache")
    sub.add_argument("--no-wait", action="store_true", help="only submit; --resume merges later")
    sub.add_argument("--resume", type=path, metavar="DIR", help="resubmit that run's lost shards, wait, and merge")
    about = "with --resume, resubmit only this one; may be repeated"
    sub.add_argument("--shard", type=Shard.parse, action="append", default=[], metavar="I/N", help=about)

    each = sub.add_argument_group("what each shard asks of Slurm")
    each.add_argument("--partition", metavar="NAME")
    each.add_argument("--gpus", type=count, metavar="N", help="(default: 1)")
    each.add_argument("--cpus", type=count, metavar="N", help="(default: 8 a GPU, or else 1)")
    each.add_argument("--time", type=count, metavar="MINUTES", help="(default: 120)")
    about = "any other sbatch option, like mem=64G; may be repeated"
    each.add_argument("--slurm", type=_sbatch_option, action="append", default=[], metavar="NAME=VALUE", help=about)
