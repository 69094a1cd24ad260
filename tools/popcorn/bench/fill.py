"""`popcorn fill`: measures what this machine has no record of."""

import argparse
import contextlib
import logging
import math
import os
import signal
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from popcorn import Op
from popcorn.bench import agenda, stale
from popcorn.bench.lookup import device_named, ops_named, split_names
from popcorn.bench.terminal import CommandError, Exit, console, say, show_table
from popcorn.checks.pool import DeviceGroup, Outcome, usable_cores, work
from popcorn.checks.tasks import Job
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import FAILURES, Record, distinct
from popcorn.evidence.store import Store, all_stores, local_store
from popcorn.workload.items import Item, read_workload

_log = logging.getLogger(__name__)
STATUSES = ("pass", "fail", "crash", "timeout", "oom", "skip")
_MOST_FAILURES_SHOWN = 20
_MOST_WORKERS = 16


def run(args: argparse.Namespace) -> Exit:
    devices = devices_named(args.device)
    ops, workload = scope(args)
    store = Store(args.out) if args.out else local_store()
    known = [] if args.force else [store] if args.out else all_stores()
    backends = split_names(args.backend)
    request = (args.limit, known, workload, args.shard, args.untuned)
    if args.stale and (args.force or args.limit or args.shard or workload):
        raise CommandError("--stale chooses its own cases, so it takes no --force, --limit, --shard or --workload")
    if args.stale:
        known = [store, *all_stores()] if args.out else known
        groups = _groups(devices, lambda device: stale.jobs(ops, backends, device, known, args.untuned))
    else:
        groups = _groups(devices, lambda device: agenda.jobs(ops, backends, device, *request))
    for problem in dict.fromkeys(problem for each in known for problem in each.problems):
        _log.warning(f"{problem}")
    if not (total := _size(groups)):
        places = " and ".join(str(environment_of(group.devices[0])) for group in groups)
        cases = f"every case of shard {args.shard}" if args.shard else "every case"
        done = f"{cases} has a record on {places}. --force measures again."
        say(f"Nothing to measure: {f'nothing that can run on {places} is stale.' if args.stale else done}")
        return Exit.OK
    journal, interrupted = Journal(store), False
    try:
        with _terminate_as_interrupt():
            measure(groups, journal, args.modules, args.workers, args.timeout, args.budget or math.inf)
    except KeyboardInterrupt:
        interrupted = True
    code = _report(journal, total)
    if args.out:
        say(f"Dispatch reads these records with POPCORN_CACHE_DIR={store.root}, or after `popcorn merge {store.root}`.")
    return Exit.INTERRUPTED if interrupted else code


def scope(args: argparse.Namespace) -> tuple[list[Op], list[Item] | None]:
    ops = ops_named(args.ops)
    workload = read_workload(args.workload) if args.workload else None
    if workload is not None and not (ops := [op for op in ops if any(item.op == op.name for item in workload)]):
        raise CommandError(f"{args.workload} has no case of {', '.join(args.ops)}")
    return ops, workload


def devices_named(text: str | None) -> list[torch.device]:
    """Every visible GPU, unless `text` numbers some or asks for the CPU."""
    names = split_names([text or ""])
    if names in ([], ["cuda"]) and torch.cuda.is_available():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return list(dict.fromkeys(map(device_named, names))) or [device_named(text)]


def _groups(devices: Sequence[torch.device], jobs_for: Callable[[torch.device], list[Job]]) -> list[DeviceGroup]:
    """Each model of GPU needs records of its own. One that cannot run a named backend is left out."""
    alike = defaultdict(list)
    for device in devices:
        alike[environment_of(device)].append(device)
    groups: list[DeviceGroup] = []
    for number, (place, members) in enumerate(alike.items(), 1):
        try:
            groups.append(DeviceGroup(members, jobs_for(members[0])))
        except CommandError as error:
            if error.code != Exit.CANNOT_RUN or (number == len(alike) and not groups):
                raise
            _log.info(f"skipped {place.model}: {error}")
    return groups


def _size(groups: Sequence[DeviceGroup]) -> int:
    return sum(len(job.tasks) for group in groups for job in group.jobs)


def measure(
    groups: Sequence[DeviceGroup],
    journal: "Journal",
    modules: Sequence[str],
    workers: int | None,
    timeout: float,
    budget: float,
) -> None:
    """`workers` is for each device."""
    _require_writable(journal.store.root)
    groups = [group for group in groups if group.jobs]
    sharing = sum(len(group.devices) for group in groups)
    sized = [(group, _workers_for(group, workers, sharing)) for group in groups]
    for group, sizes in sized:
        place, used = environment_of(group.devices[0]), sum(map(bool, sizes))
        workers_text = f"{sum(sizes)} workers" + (f" on {used} devices" if used > 1 else "")
        say(f"Measuring {_size([group])} cases on {place}, with {workers_text}, into {journal.store.root}")
    outcomes = work(sized, modules, timeout, budget)
    try:
        with contextlib.closing(outcomes), _progress(_size(groups)) as advance:
            for outcome in outcomes:
                journal.add(outcome)
                if outcome.final:
                    advance(outcome)
    finally:
        journal.tidy()


def _workers_for(group: DeviceGroup, workers: int | None, sharing: int) -> list[int]:
    """No device gets more workers than its share of the jobs, or the first would take them all."""
    shares = [len(group.jobs[place :: len(group.devices)]) for place in range(len(group.devices))]
    return [
        share and min(share, workers or _default_workers(device, sharing))
        for device, share in zip(group.devices, shares, strict=True)
    ]


class Journal:
    """Stores each record as it comes, then folds this run's many small files into one an op."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.records: list[Record] = []
        self.problems: dict[str, None] = {}
        self.finished = 0
        self._files: list[Path] = []

    def add(self, outcome: Outcome) -> None:
        if outcome.record is None:
            self.problems[outcome.problem] = None
            return
        self.records.append(outcome.record)
        self._files += self.store.append([outcome.record])
        self.finished += outcome.final

    def tidy(self) -> None:
        self.records = distinct(self.records)
        self.store.replace(self._files, self.records)
        for op in {record.op for record in self.records}:
            self.store.entries(op)


def _require_writable(root: Path) -> None:
    try:
        (root / "records").mkdir(parents=True, exist_ok=True)
        if not os.access(root / "records", os.W_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        remedy = "pass --out, or set POPCORN_CACHE_DIR to a writable folder"
        raise CommandError(f"cannot write under {root} ({error.strerror}): {remedy}", Exit.CANNOT_RUN) from error


def _default_workers(device: torch.device, sharing: int) -> int:
    """`sharing` devices divide the cores."""
    cores = usable_cores()
    # Each worker's CUDA context takes about a gibibyte.
    fitting = torch.cuda.mem_get_info(device)[0] // 2**32 if device.type == "cuda" else cores
    return max(1, min(cores // sharing, fitting, _MOST_WORKERS))


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[Outcome], None]]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console(stderr=True)) as progress:
        bar = progress.add_task("starting workers", total=total)

        def advance(outcome: Outcome) -> None:
            progress.update(bar, advance=1, description=f"{outcome.task.op} {outcome.task.impl}")
            done, task = int(progress.tasks[0].completed), progress.tasks[0]
            # A log has no bar, so it gets a line for each tenth.
            if not progress.console.is_terminal and total > 10 and done * 10 // total > (done - 1) * 10 // total:
                _log.info(f"{done}/{total} after {task.elapsed:.0f} s")

        yield advance


def _report(journal: Journal, total: int) -> Exit:
    show_summary(journal.records)
    failures = [record for record in journal.records if record.status in FAILURES]
    for record in failures[:_MOST_FAILURES_SHOWN]:
        say(f"{record.status}: {record.op}[{record.impl}]{record.case}\n    {record.reason}")
    if len(failures) > _MOST_FAILURES_SHOWN:
        say(f"and {len(failures) - _MOST_FAILURES_SHOWN} more failures, which `popcorn export` lists")
    for problem in journal.problems:
        _log.error(f"{problem}")
    left = f" {total - journal.finished} cases are left: run it again to go on." if journal.finished < total else ""
    say(f"{len(journal.records)} records written, {len(failures)} of them failures.{left}")
    return Exit.CANNOT_RUN if journal.problems else Exit.FAILED if failures else Exit.OK


def show_summary(records: Sequence[Record]) -> None:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for record in records:
        counts[record.op, record.impl].update([record.status, *(["timed"] if record.timing else [])])
    columns = [name for name in (*STATUSES, "timed") if name == "pass" or any(count[name] for count in counts.values())]
    rows = [[*names, *(count[name] for name in columns)] for names, count in sorted(counts.items())]
    if rows:
        show_table("Records", ["op", "implementation", *columns], rows)
