"""`popcorn submit`: runs the shards of a fill as a Slurm array, waits, and merges what they measured."""

import argparse
import contextlib
import logging
import os
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from popcorn.bench.cluster import request, slurm
from popcorn.bench.cluster.shards import Shard
from popcorn.bench.cluster.submission import Submission
from popcorn.bench.merge import merge
from popcorn.bench.terminal import CommandError, Exit, say
from popcorn.evidence.record import FAILURES
from popcorn.evidence.store import Store

_log = logging.getLogger(__name__)
_LONGEST_PAUSE_SECONDS = 30.0
# For a controller that restarts, and for a shared file system to show what a node wrote.
_OUTAGE_SECONDS = 600.0
_LAG_SECONDS = 60.0


def run(args: argparse.Namespace) -> Exit:
    submission = request.resumed_submission(args) if args.resume else request.new_submission(args)
    shards = _to_resubmit(submission, args.shard) if args.resume else submission.shards
    resume = f"popcorn submit --resume {shlex.quote(str(submission.folder))}"
    if shards:
        ids = slurm.start(submission, shards)
        submission.jobs |= {str(shard.number): job for shard, job in zip(shards, ids, strict=True)}
        submission.save()
        say(f"Submitted {len(shards)} of {submission.total} shards as job {ids[0].partition('_')[0]}.")
    say(f"Logs and results are in {submission.folder}")
    if args.no_wait:
        say(f"`{resume}` waits for the jobs, and merges.")
        return Exit.OK
    try:
        states = _wait(submission)
    except (KeyboardInterrupt, CommandError):
        arrays = " ".join(dict.fromkeys(job.partition("_")[0] for job in submission.jobs.values()))
        _log.info(f"The jobs go on. `{resume}` waits for them again, and `scancel {arrays}` ends them.")
        raise
    return _conclude(submission, states, resume)


def _unfinished(submission: Submission) -> dict[Shard, slurm.State]:
    """Slurm is asked first, so a shard that ends meanwhile does not count as lost."""
    known = slurm.states()
    shards = (shard for shard in submission.shards if not submission.receipt(shard).exists())
    return {shard: known.get(submission.job(shard), slurm.FORGOTTEN) for shard in shards}


def _to_resubmit(submission: Submission, chosen: Sequence[Shard]) -> list[Shard]:
    lost = [shard for shard, state in _unfinished(submission).items() if not state.active]
    for shard in (shard for shard in chosen if shard not in lost):
        say(f"Shard {shard} is not lost, so it is not resubmitted.")
    if lost := [shard for shard in lost if not chosen or shard in chosen]:
        request.require_same_plan(submission)
    return lost


def _wait(submission: Submission) -> dict[Shard, slurm.State]:
    """Until no shard is queued or running. Returns the lost ones."""
    started = answered = active = time.monotonic()
    shown = ""
    while True:
        try:
            left, answered = _unfinished(submission), time.monotonic()
        except CommandError:
            if time.monotonic() - answered > _OUTAGE_SECONDS:
                raise
        else:
            if any(state.active for state in left.values()):
                active = answered
            elif answered - active > _LAG_SECONDS or all(state.name != "COMPLETED" for state in left.values()):
                return left
            if shown != (shown := _progress(submission, left)):
                _log.info(shown)
        time.sleep(min(1 + (time.monotonic() - started) / 60, _LONGEST_PAUSE_SECONDS))


def _progress(submission: Submission, left: dict[Shard, slurm.State]) -> str:
    counts = Counter(state.name.lower() + (f" ({state.reason})" if state.reason else "") for state in left.values())
    return ", ".join(
        [f"{submission.total - len(left)} finished", *(f"{n} {name}" for name, n in sorted(counts.items()))]
    )


def _conclude(submission: Submission, lost: dict[Shard, slurm.State], resume: str) -> Exit:
    """What a lost shard had measured is merged as well, and is not measured again."""
    stores = [Store(submission.results(shard), read_only=True) for shard in submission.shards]
    statuses = Counter(record.status for store in stores for op in store.ops() for record in store.records(op))
    for shard, state in lost.items():
        log = slurm.log_of(submission, shard)
        told = f"{_last_line(log)}\n    log: {log}" if log.exists() else "it wrote no log"
        _log.error(f"shard {shard} was lost (job {submission.job(shard)}, {state.name}): {told}")
        _log.info(f"    resubmit it alone with `{resume} --shard {shard}`")
    if statuses:
        merge(stores, Store(Path(submission.out)), prune=False)
    failures = sum(count for status, count in statuses.items() if status in FAILURES)
    finished = f"{submission.total - len(lost)} of {submission.total} shards finished"
    say(f"{finished}, with {statuses.total()} records, {failures} of them failures.")
    return Exit.CANNOT_RUN if lost else Exit.FAILED if failures else Exit.OK


def _last_line(log: Path) -> str:
    with contextlib.suppress(OSError, IndexError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1000))
        return file.read().decode(errors="replace").strip().splitlines()[-1]
    return "its log is empty"
