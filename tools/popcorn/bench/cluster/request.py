"""Turns the command line of `submit` into a new submission, or into one to go on with."""

import argparse
import contextlib
import hashlib
import os
import shutil
import time
import uuid
from pathlib import Path

from popcorn.bench import agenda, fill
from popcorn.bench.arguments import CASE_SECONDS
from popcorn.bench.cli import build_parser
from popcorn.bench.cluster import options, slurm
from popcorn.bench.cluster.shards import MOST_SHARDS
from popcorn.bench.cluster.submission import FILE, Submission
from popcorn.bench.lookup import split_names
from popcorn.bench.terminal import CommandError
from popcorn.evidence.store import local_root
from popcorn.implementations.user_modules import import_modules

_PLAN_FLAGS = ("backend", "workload", "limit", "untuned", "shards", "device", "dir")


def new_submission(args: argparse.Namespace) -> Submission:
    if args.shard:
        raise CommandError("--shard picks what --resume resubmits; a new run takes --shards N")
    if not args.shards or args.shards > MOST_SHARDS:
        raise CommandError(f"submit needs --shards N, with N at most {MOST_SHARDS}, or --resume DIR")
    if args.gpus and args.device == "cpu":
        raise CommandError("--gpus cannot go with --device cpu")
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    folder = _usable(args.dir or Path(local_root(), "submissions", name))
    if (folder / FILE).exists():
        raise CommandError(f"{folder} holds an earlier run: go on with --resume, or name another --dir")
    ops, backends, asked = [op.name for op in fill.scope(args)[0]], split_names(args.backend), _asked_of_slurm(args)
    slurm.require_programs()
    device = args.device or ("cuda" if args.gpus or slurm.has_gpus(args.partition) else "cpu")

    command = ["fill", *ops, f"--device={device}", *(f"--backend={backend}" for backend in backends)]
    command += [f"--import={module}" for module in args.modules] + _worker_flags(args)
    command += [f"--limit={args.limit}"] if args.limit else []
    command += ["--untuned"] if args.untuned else []
    if args.workload:
        # The shards must split the same cases, even if the file changes before the last one starts.
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(shutil.SameFileError):
            shutil.copyfile(args.workload, folder / "workload.jsonl")
        command.append(f"--workload={folder / 'workload.jsonl'}")
    cases = _cases(command)
    if args.shards > len(cases):
        raise CommandError(f"the plan has {len(cases)} cases, too few for --shards {args.shards}")

    sbatch = options.with_defaults(asked, gpus=(args.gpus or 1) if device == "cuda" else 0)
    out = os.path.abspath(args.out or local_root())
    return Submission(folder, args.shards, command, os.getcwd(), out, sbatch, _digest(cases))


def resumed_submission(args: argparse.Namespace) -> Submission:
    """The plan is fixed, but a shard may get more time or memory, fewer workers, or another partition."""
    if given := ["OPS"] * bool(args.ops) + [f"--{flag}" for flag in _PLAN_FLAGS if getattr(args, flag)]:
        raise CommandError(f"{given[0]} cannot go with --resume, which keeps the run's own plan")
    submission = Submission.read(_usable(args.resume))
    if strangers := [shard for shard in args.shard if shard.total != submission.total]:
        raise CommandError(f"--shard {strangers[0]}: this run has {submission.total} shards")
    submission.sbatch = options.overridden(submission.sbatch, _asked_of_slurm(args))
    submission.fill += _worker_flags(args)
    submission.out = os.path.abspath(args.out or submission.out)
    slurm.require_programs()
    with contextlib.chdir(submission.cwd):
        import_modules(build_parser().parse_args(submission.fill).modules)
    return submission


def require_same_plan(submission: Submission) -> None:
    if _digest(_cases(submission.fill)) != submission.plan:
        raise CommandError(
            "the ops' cases have changed since this run began, so a new shard would not fit the others: "
            f"keep the results with `popcorn merge {submission.folder}/shards/*`, and submit a new run"
        )


def _usable(folder: Path) -> Path:
    text = os.path.abspath(folder)
    if not text.isprintable() or set(text) & set("%\\'"):
        raise CommandError(f"Slurm cannot log into {text!r}: name a --dir without %, \\ or '")
    return Path(text)


def _worker_flags(args: argparse.Namespace) -> list[str]:
    flags = [f"--workers={args.workers}"] if args.workers else []
    return flags + ([f"--timeout={args.timeout}"] if args.timeout != CASE_SECONDS else [])


def _asked_of_slurm(args: argparse.Namespace) -> options.Options:
    if reserved := [name for name, _ in args.slurm if name in slurm.RESERVED]:
        raise CommandError(f"--slurm {reserved[0]}: submit sets this itself")
    if args.partition and not args.partition.isprintable():
        raise CommandError(f"--partition: {args.partition!r} is not a partition's name")
    named = {"partition": args.partition, "gpus-per-node": args.gpus, "cpus-per-task": args.cpus, "time": args.time}
    return options.checked({name: value for name, value in named.items() if value} | dict(args.slurm))


def _cases(command: list[str]) -> list[str]:
    """As the shards will see them. The machine that submits need not have their GPUs."""
    args = build_parser().parse_args(command)
    ops, workload = fill.scope(args)
    whole = agenda.steps(ops, args.backend, args.device, args.limit, workload)
    return [repr(step) for name in sorted(whole) for step in whole[name]]


def _digest(cases: list[str]) -> str:
    return hashlib.sha256("\n".join(cases).encode()).hexdigest()
