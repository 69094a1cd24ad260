"""`popcorn merge`: combines folders of results into one, with its dispatch cache; or checks one."""

import argparse
import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path

from popcorn import KERNELS
from popcorn.bench.stale import outstanding, pruned
from popcorn.bench.terminal import CommandError, Exit, say, show_table
from popcorn.evidence.files import write_atomically
from popcorn.evidence.record import REFERENCE, Record, distinct
from popcorn.evidence.store import Store, local_store, shipped_store

_log = logging.getLogger(__name__)
# The same reference on the same model of device should take about the same time in any environment.
DISAGREEMENT = 1.25


def run(args: argparse.Namespace) -> Exit:
    sources = [existing(folder) for folder in args.folders]
    if args.check:
        stores = [*sources, *([existing(args.out)] if args.out else [])] or [_shipped()]
        return min((code for store in stores if (code := check(store))), default=Exit.OK)
    if not sources:
        raise CommandError("merge needs at least one folder of results, or --check")
    return merge(sources, Store(args.out) if args.out else local_store(), args.prune)


def existing(folder: Path) -> Store:
    store = Store(folder, read_only=True)
    if not store.ops():
        state = "holds no records (expected records/<op>/*.parquet)" if folder.is_dir() else "is not a folder"
        raise CommandError(f"{folder} {state}")
    return store


def _shipped() -> Store:
    if (store := shipped_store()) is None or not store.ops():
        raise CommandError("there is no shipped evidence to check: name a folder", Exit.CANNOT_RUN)
    return store


def staleness(record: Record) -> str | None:
    return KERNELS[record.op].definition.staleness(record) if record.op in KERNELS else None


def _still_stale(op: str, records: Sequence[Record]) -> list[Record]:
    return outstanding(KERNELS[op], records) if op in KERNELS else []


def merge(sources: Sequence[Store], out: Store, prune: bool) -> Exit:
    """Reads everything before it writes anything, so an unreadable input changes nothing."""
    stores = [out, *sources]
    ops = sorted({op for store in stores for op in store.ops()})
    old = {op: [out.records_folder(op) / name for name in out.segment_names(op)] for op in ops}
    found = {op: [record for store in stores for record in store.records(op)] for op in ops}
    if problems := list(dict.fromkeys(problem for store in stores for problem in store.problems)):
        raise CommandError("nothing was merged:\n  " + "\n  ".join(problems), Exit.FAILED)
    everything, rows = [], []
    for op, records in found.items():
        records = pruned(KERNELS[op], distinct(records)) if prune and op in KERNELS else distinct(records)
        out.replace(old[op], records)
        if records:
            write_atomically(out.cache_path(op), out.expected_cache(op))
        else:
            out.cache_path(op).unlink(missing_ok=True)
        passes = sum(record.status == "pass" for record in records)
        stale = len(_still_stale(op, records))
        rows.append([op, len(records), passes, len(records) - passes, stale, len({r.environment for r in records})])
        everything += records
    show_table(f"Merged into {out.root}", ["op", "records", "passes", "others", "stale", "environments"], rows)
    for line in disagreements(everything):
        _log.warning(f"{line}")
    return Exit.OK


def disagreements(records: Sequence[Record]) -> Iterator[str]:
    """Pairs of environments on one model of device whose timings of the reference differ."""
    walls: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for record in records:
        if record.impl == REFERENCE and record.timing:
            case = f"{record.op} {record.kind} {record.case.dims}"
            walls[record.environment.model, str(record.environment)][case] = record.timing.wall_us
    for one, other in combinations(sorted(walls), 2):
        shared = sorted(walls[one].keys() & walls[other].keys())
        if one[0] == other[0] and shared:
            ratio = statistics.median(walls[one][case] / walls[other][case] for case in shared)
            if max(ratio, 1 / ratio) > DISAGREEMENT:
                yield f"reference timings disagree: {ratio:.2f}x as long on ({one[1]}) as on ({other[1]})"


def check(store: Store) -> Exit:
    problems, total = [], 0
    stale: Counter[tuple[str, str, str]] = Counter()
    for op in store.ops():
        records, path = store.records(op), store.cache_path(op)
        total += len(records)
        if not path.is_file() or path.read_bytes() != store.expected_cache(op):
            problems.append(f"{path} does not match the records: run `popcorn merge {store.root} --out {store.root}`")
        stale.update((op, record.impl, str(staleness(record))) for record in _still_stale(op, records))
    for problem in dict.fromkeys([*store.problems, *problems]):
        _log.error(f"{problem}")
    if stale:
        rows = [[*key, count] for key, count in sorted(stale.items())]
        show_table("Stale evidence", ["op", "implementation", "why", "records"], rows)
        say("Measure these again with `popcorn fill --stale`, then drop the old records with `popcorn merge --prune`.")
    if problems or store.problems:
        return Exit.FAILED
    say(f"The cache in {store.root} matches its {total} records; {stale.total()} are stale.")
    return Exit.STALE if stale else Exit.OK
