"""`popcorn publish`: adds the records that a dataset lacks. It changes no file there, so publishers cannot collide."""

import argparse
import logging
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import get_token

from popcorn.bench.hub import default_dataset, intake
from popcorn.bench.hub.privacy import Censor
from popcorn.bench.hub.remote import TOKEN_REMEDY, Remote, require_within_limits
from popcorn.bench.merge import existing, staleness
from popcorn.bench.terminal import CommandError, Exit, say, show_table
from popcorn.evidence.record import Record, distinct
from popcorn.evidence.store import Store, local_store

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> Exit:
    if args.out:
        Store(args.out).append(records := _publishable(args.folders))
        _show(f"Written to {args.out}; nothing was uploaded", records)
        return Exit.OK
    repo = default_dataset.repo_named(args.repo)
    if not get_token():
        raise CommandError(f"publishing needs a token that may write to {repo}: {TOKEN_REMEDY}", Exit.CANNOT_RUN)
    records = _publishable(args.folders)
    with tempfile.TemporaryDirectory() as scratch:
        revision = _upload(Remote(repo, args.revision), records, Path(scratch))
    say(f"Fetch it with `popcorn pull --repo {repo} --revision {revision}`. The revision to pin:")
    say(revision)
    return Exit.OK


def _publishable(folders: Sequence[Path]) -> list[Record]:
    stores = [existing(folder) for folder in folders] or [local_store()]
    found = distinct(record for store in stores for op in store.ops() for record in store.records(op))
    if problems := list(dict.fromkeys(problem for store in stores for problem in store.problems)):
        raise CommandError("nothing was published:\n  " + "\n  ".join(problems), Exit.FAILED)
    censor, kept = Censor(), []
    left_out: Counter[str] = Counter()
    for record in found:
        if reason := staleness(record):
            left_out[f"they are stale, since {reason}"] += 1
        elif (cleaned := censor.cleaned(record)) is None:
            left_out["a name, option or version holds a path, or this machine's user or host name"] += 1
        else:
            try:
                kept.append(intake.checked(record.op, cleaned.to_row()))
            except ValueError as error:
                left_out[str(error)] += 1
    for reason, count in left_out.items():
        _log.warning(f"left out {count} records: {reason}")
    if not kept:
        raise CommandError("there are no records to publish: run `popcorn fill`, or name a folder of results")
    return kept


def _upload(remote: Remote, records: Sequence[Record], scratch: Path) -> str:
    """Reading what is there also keeps it from adding to a dataset that nobody could then pull."""
    listed, ops = remote.listing()[0], {record.op for record in records}
    saved = intake.download(remote, {op: listed.get(op, []) for op in sorted(ops)}, scratch)
    there = {_run_key(record) for _, theirs in intake.read(saved) for record in theirs}
    if not (new := [record for record in records if _run_key(record) not in there]):
        say(f"{remote.repo} already has these {len(records)} records.")
        return remote.commit
    files = {path.relative_to(scratch).as_posix(): path for path in Store(scratch).append(new)}
    for name, path in files.items():
        saved[path.parent.name][name] = path
    sizes = {file.path: file.size for theirs in listed.values() for file in theirs}
    require_within_limits(sizes | {name: path.stat().st_size for name, path in files.items()})
    intake.require_small_unpacked(saved)
    revision = remote.add(files, f"Add {len(new)} records")
    _show(f"Published to {remote.repo}", new)
    return revision


def _run_key(record: Record) -> tuple[Any, ...]:
    return record.slot(), record.created_ns, record.timing is not None


def _show(title: str, records: Sequence[Record]) -> None:
    counts = Counter((record.op, str(record.environment)) for record in records)
    show_table(title, ["op", "environment", "records"], [[*key, count] for key, count in sorted(counts.items())])
