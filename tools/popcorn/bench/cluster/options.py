"""Combines sbatch options so that none excludes another, as its manual has it."""

import itertools
import os
import re

from popcorn.bench.terminal import CommandError

Options = dict[str, str | int | bool]

_MINUTES = 120
_CORES_A_GPU = 8
# The entries of `gres` that ask for GPUs, for shares of them, or for nothing at all.
_GPU_GRES = re.compile(r"(gres[:/])?(gpu|mps|shard|none)(:.*)?", re.IGNORECASE)
_GPU_COUNTS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres")
_EXCLUSIVE = (
    ("cpus-per-task", "cpus-per-gpu"),
    ("gpus-per-node", "gpus-per-task"),
    ("mem", "mem-per-cpu", "mem-per-gpu"),
    ("core-spec", "thread-spec"),
    ("hint", "extra-node-info", "ntasks-per-core"),
    ("hint", "extra-node-info", "threads-per-core"),
    ("ntasks-per-gpu", "gpus-per-task"),
    ("ntasks-per-gpu", "gpus-per-socket"),
)
_FLAGS = {"cpus-per-task": "--cpus", "gpus-per-node": "--gpus"}


def checked(asked: Options) -> Options:
    given = _names(asked)
    for pair in (pair for group in _EXCLUSIVE for pair in itertools.combinations(group, 2) if given >= set(pair)):
        one, other = (f"{name} ({_FLAGS[name]})" if name in _FLAGS else name for name in pair)
        raise CommandError(f"Slurm's {one} and {other} exclude each other: give only one")
    if "gpus-per-socket" in asked and "sockets-per-node" not in asked:
        raise CommandError("Slurm's gpus-per-socket needs --slurm sockets-per-node=N")
    return asked


def with_defaults(asked: Options, gpus: int) -> Options:
    """A default gives way to any option for the same resource, also in a variable like SBATCH_GRES."""
    given = _names(asked) | _names(_inherited())
    defaults: Options = {"time": _MINUTES}
    if gpus and "cpus-per-gpu" not in given:
        defaults["cpus-per-task"] = _CORES_A_GPU * gpus
    if gpus and given.isdisjoint(_GPU_COUNTS):
        defaults["gpus-per-node"] = gpus
    return defaults | asked


def overridden(earlier: Options, later: Options) -> Options:
    """The later options replace the earlier ones that they exclude, and any other count of GPUs."""
    groups = (group for group in (*_EXCLUSIVE, _GPU_COUNTS) if not _names(later).isdisjoint(group))
    replaced = {name for group in groups for name in group}
    kept = {name: value for name, value in earlier.items() if name not in replaced}
    if "gres" in replaced and (others := [each for each in _gres(earlier) if not _GPU_GRES.fullmatch(each)]):
        kept["gres"] = ",".join(others)
    return kept | later


def with_task_count(options: Options) -> Options:
    """sbatch needs one beside `gpus-per-task`, unless it can work it out from `gpus`."""
    given = _names(options) | _names(_inherited())
    return options | {"ntasks": 1} if "gpus-per-task" in given and "gpus" not in given else options


def _gres(options: Options) -> list[str]:
    return str(options["gres"]).split(",") if "gres" in options else []


def _names(options: Options) -> set[str]:
    """`gres` counts only where it is about GPUs."""
    return {name for name in options if name != "gres" or any(map(_GPU_GRES.fullmatch, _gres(options)))}


def _inherited() -> Options:
    values = {
        name: os.environ.get(f"SBATCH_{name.upper().replace('-', '_')}") for name in (*_GPU_COUNTS, "cpus-per-gpu")
    }
    return {name: value for name, value in values.items() if value}
