"""Starts shards through submitit, and asks Slurm how they are doing."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import submitit
from submitit.core.utils import FailedJobError, JobPaths

from popcorn.bench.cluster.options import with_task_count
from popcorn.bench.cluster.shards import Shard
from popcorn.bench.cluster.submission import Submission
from popcorn.bench.cluster.task import run_shard
from popcorn.bench.terminal import CommandError, Exit

# They would change which jobs exist, or where submitit looks for them.
RESERVED = ("array", "error", "nodes", "ntasks", "ntasks-per-node", "output", "wait", "wrap")
_ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
_ANSWER_SECONDS = 120


class State(NamedTuple):
    name: str
    reason: str = ""

    @property
    def active(self) -> bool:
        return self.name not in (*_ENDED, FORGOTTEN.name)


FORGOTTEN = State("no longer known to Slurm")


def require_programs() -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue", "sinfo") if not shutil.which(name)]:
        remedy = "run `popcorn fill --shard I/N --out DIR` on each machine, then `popcorn merge`"
        raise CommandError(
            f"submit needs Slurm, and {missing[0]} is not on the PATH. Without it, {remedy}", Exit.CANNOT_RUN
        )


def has_gpus(partition: str | None) -> bool:
    return "gpu" in _ask("sinfo", "--noheader", "--format=%G", *([f"--partition={partition}"] if partition else []))


def start(submission: Submission, shards: Sequence[Shard]) -> list[str]:
    """Their jobs' ids."""
    executor = submitit.SlurmExecutor(submission.logs)
    executor.update_parameters(
        job_name="popcorn",
        wckey=None,
        stderr_to_stdout=True,
        # Each record is stored as it comes, so the end of the time limit needs no warning.
        signal_delay_s=0,
        # One process needs no job step, and srun would not inherit the job's cores.
        use_srun=False,
        # submitit spells these with underscores, and would repeat any that it also sets.
        additional_parameters={
            name.replace("-", "_"): value for name, value in with_task_count(submission.sbatch).items()
        },
    )
    commands = [[*submission.fill, f"--shard={shard}", f"--out={submission.results(shard)}"] for shard in shards]
    try:
        jobs = executor.map_array(run_shard, [submission.cwd] * len(shards), commands, map(submission.receipt, shards))
    except FailedJobError as error:
        raise CommandError(f"Slurm refused the jobs: {error}", Exit.CANNOT_RUN) from error
    return [job.job_id for job in jobs]


def states() -> dict[str, State]:
    """This user's jobs. submitit would ask `sacct`, and without accounting would wait for a lost job for ever."""
    listing = _ask(
        "squeue", "--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r"
    )
    rows = (line.strip().split("|", 2) for line in listing.splitlines())
    return {row[0]: State(row[1], "" if row[2] == "None" else row[2]) for row in rows if len(row) == 3}


def log_of(submission: Submission, shard: Shard) -> Path:
    return JobPaths(submission.logs, submission.job(shard)).stdout


def _ask(*command: str) -> str:
    # A user's own defaults for these programs would hide jobs.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise CommandError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s", Exit.CANNOT_RUN) from None
    if done.returncode:
        raise CommandError(f"{command[0]} failed: {done.stderr.strip()}", Exit.CANNOT_RUN)
    return done.stdout
