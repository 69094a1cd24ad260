"""`popcorn pull`: builds a dataset's evidence in a new folder, and only then puts that folder into use."""

import argparse
import contextlib
import hashlib
import json
import logging
import re
import shutil
import tempfile
import uuid
from collections.abc import Collection
from pathlib import Path

from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

from popcorn.bench.hub import default_dataset, intake
from popcorn.bench.hub.remote import Remote
from popcorn.bench.merge import staleness
from popcorn.bench.terminal import CommandError, Exit, say
from popcorn.errors import StoreError
from popcorn.evidence.files import write_atomically
from popcorn.evidence.store import PULL_FILE, Pull, Store, last_pull, local_root

_log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> Exit:
    repo = default_dataset.repo_named(args.repo)
    pointer = Path(local_root(), PULL_FILE)
    try:
        pointer.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(pointer.with_name("lock")):
            _refresh(Remote(repo, default_dataset.revision_named(repo, args.revision)), pointer)
    except CommandError as error:
        raise CommandError(f"nothing was pulled: {error}", error.code) from error
    except OSError as error:
        remedy = "make room, or set POPCORN_CACHE_DIR to a writable folder"
        raise CommandError(
            f"cannot write under {pointer.parent} ({error.strerror}): {remedy}", Exit.CANNOT_RUN
        ) from error
    return Exit.OK


def _refresh(remote: Remote, pointer: Path) -> None:
    old = _in_use()
    same = old and (old.repo, old.revision) == (remote.repo, remote.commit)
    if old and same and old.digest == _digest(pointer.with_name(old.folder)):
        say(f"Already up to date with {remote.repo} at {remote.commit}.")
        return
    folder = pointer.with_name(uuid.uuid4().hex)
    try:
        summary = _build(remote, folder)
        new = Pull(remote.repo, remote.commit, folder.name, _digest(folder))
        write_atomically(pointer, json.dumps(new._asdict()).encode() + b"\n")
    finally:
        # The last pull stays as well, since a running program may be in the middle of reading it.
        _remove_unused(pointer.parent, {pull.folder for pull in (old, _in_use()) if pull})
    say(f"Pulled {remote.repo} at {remote.commit}: {summary}.")


def _in_use() -> Pull | None:
    with contextlib.suppress(StoreError):
        return last_pull()
    return None


def _build(remote: Remote, folder: Path) -> str:
    """Every file is written anew from checked records, the dispatch cache included."""
    listed, strays = remote.listing()
    if strays:
        _log.warning(f"ignored {len(strays)} files outside records/<op>/, like {strays[0][:100]!r}")
    folder.mkdir()
    store, total, stale = Store(folder), 0, 0
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for op, records in intake.read(intake.download(remote, listed, Path(scratch))):
            store.append(records)
            write_atomically(store.cache_path(op), store.expected_cache(op))
            total += len(records)
            stale += sum(staleness(record) is not None for record in records)
    if not total:
        raise CommandError(f"{remote.repo} holds no records (expected records/<op>/*.parquet)", Exit.FAILED)
    return f"{total} records of {len(store.ops())} ops, {stale} of them stale for this release"


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            digest.update(repr((path.relative_to(folder).parts, hashlib.sha256(path.read_bytes()).digest())).encode())
    return digest.hexdigest()


def _remove_unused(home: Path, keep: Collection[str]) -> None:
    """Also clears what a killed pull left."""
    for path in home.iterdir():
        if re.fullmatch("[0-9a-f]{32}", path.name) and path.name not in keep:
            shutil.rmtree(path, ignore_errors=True)
