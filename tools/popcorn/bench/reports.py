"""The commands that only read: `export`, `info` and `list`."""

import argparse
import contextlib
import inspect
import json
import logging
import math
import platform
import textwrap
from collections import Counter
from typing import Any

import torch

import popcorn
from popcorn import Op
from popcorn.bench import outlook
from popcorn.bench.lookup import device_named, ops_named, split_names, unknown
from popcorn.bench.merge import staleness
from popcorn.bench.stale import pruned
from popcorn.bench.terminal import Exit, one_line, say, show_table
from popcorn.errors import StoreError
from popcorn.evidence.environment import TRITON_DISTRIBUTIONS, environment_of, installed_version
from popcorn.evidence.record import FAILURES, REFERENCE, Record, distinct
from popcorn.evidence.store import Store, all_stores, last_pull, local_root, shipped_store
from popcorn.implementations import backends

_log = logging.getLogger(__name__)


def _warn(stores: list[Store]) -> None:
    for problem in dict.fromkeys(problem for store in stores for problem in store.problems):
        _log.warning(f"{problem}")


def export(args: argparse.Namespace) -> Exit:
    stores = all_stores()
    stored = sorted({op for store in stores for op in store.ops()})
    for op in split_names(args.ops):
        if op not in stored and op not in popcorn.KERNELS:
            raise unknown("op", op, sorted({*stored, *popcorn.KERNELS}))
    for op in split_names(args.ops) or stored:
        by_store = [(store, store.records(op)) for store in stores]
        origins = {(r.slot(), r.created_ns): store.origin for store, records in by_store for r in records}
        for record in _fresh(distinct(record for _, records in by_store for record in records)):
            row = record.to_row() | {"options": record.case.options}
            row["source"] = origins[record.slot(), record.created_ns]
            print(json.dumps(_strict_json(row)))
    _warn(stores)
    return Exit.OK


def _fresh(records: list[Record]) -> list[Record]:
    """With the failures that still stand. For code that is not imported, its newest version counts as fresh."""
    newest = {record.impl: record.fingerprints for record in sorted(records, key=lambda record: record.created_ns)}

    def loaded(record: Record) -> bool:
        return record.op in popcorn.KERNELS and record.impl in popcorn.KERNELS[record.op].definition.implementations

    records = pruned(popcorn.KERNELS[records[0].op], records) if any(map(loaded, records)) else records
    return [r for r in records if loaded(r) or (not staleness(r) and r.fingerprints == newest[r.impl])]


def _strict_json(value: Any) -> Any:
    """JSON has no infinity, which is the error against a truth of zero."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def list_ops(args: argparse.Namespace) -> Exit:
    ops = ops_named(args.ops)
    if args.full:
        _table_of(ops)
    elif split_names(args.ops):
        say("\n\n".join(map(_described, ops)))
    else:
        width = max(len(op.name) for op in ops) + 2
        summaries = {op.name: _doc(op).partition("\n\n")[0] or op.spec.formula for op in ops}
        say("\n".join(one_line(f"{name:<{width}}", summary) for name, summary in summaries.items()))
        say("`popcorn list OP` describes one.", stderr=True)
    return Exit.OK


def _doc(op: Op) -> str:
    return inspect.getdoc(op.spec.reference) or ""


def _described(op: Op) -> str:
    formula = op.spec.formula and f"formula: {op.spec.formula}"
    parts = [_doc(op), formula, f"implementations: {', '.join(op.definition.implementations)}"]
    return "\n".join([op.spec.describe(), *(textwrap.indent(part, "  ") for part in parts if part)])


def _table_of(ops: list[Op]) -> None:
    rows = [
        [
            op.name,
            f"{op.spec.describe().removeprefix(op.name)}\n{op.spec.formula}",
            ", ".join(op.definition.implementations),
        ]
        for op in ops
    ]
    show_table("Ops", ["op", "arguments and formula", "implementations"], rows)


def info(args: argparse.Namespace) -> Exit:
    device = device_named(args.device)
    place, stores = environment_of(device), all_stores()
    triton = installed_version(TRITON_DISTRIBUTIONS) or "not installed"
    say(f"popcorn {popcorn.__version__}, Python {platform.python_version()}, torch {place.torch}, triton {triton}")
    say(f"device: {device} ({place.model}, {place.arch})")
    if args.full:
        _everything(device, stores)
    else:
        outlook.show(device, stores)
    _warn(stores)
    return Exit.OK


def _everything(device: torch.device, stores: list[Store]) -> None:
    place, shipped = environment_of(device), shipped_store()
    say(f"local evidence: {local_root()}")
    # The stores report a damaged one below.
    with contextlib.suppress(StoreError):
        if pull := last_pull():
            say(f"pulled evidence: {pull.repo} at {pull.revision}")
    say(
        f"shipped evidence: {shipped.root if shipped else 'none (not in this build, or POPCORN_SKIP_REPORTS is set)'}\n"
    )

    rows = [[REFERENCE, place.torch, "ready", "the reference"]]
    for name, manifest in backends.manifests().items():
        refusal = backends.install_refusal(manifest) or backends.device_refusal(manifest, device)
        version = backends.library_version(manifest.distributions) or "-"
        rows.append([name, version, "unavailable" if refusal else "ready", refusal.reason if refusal else ""])
    show_table("Backends", ["backend", "library", "state", "why"], rows)

    counts: Counter[tuple[str, str, str, str]] = Counter()
    for op in ops_named([]):
        for entry in (entry for store in stores for entry in store.entries(op.name)):
            state = (
                "stale" if op.definition.staleness(entry) else "failed" if entry.status in FAILURES else entry.status
            )
            counts[entry.environment.arch, op.name, entry.impl, state] += 1
    for arch in dict.fromkeys([place.arch, *sorted(key[0] for key in counts)]):
        _coverage(arch, arch == place.arch, {key[1:]: count for key, count in counts.items() if key[0] == arch})


def _coverage(arch: str, here: bool, counts: dict[tuple[str, ...], int]) -> None:
    if not counts:
        say(f"No evidence for this device ({arch}): every call runs the reference until `popcorn fill` measures.\n")
        return

    def cell(op: str, impl: str) -> str:
        found = [(counts.get((op, impl, state)), state) for state in ("pass", "failed", "oom", "stale")]
        return ", ".join(f"{count} {state}" for count, state in found if count) or "-"

    impls = sorted({key[1] for key in counts})
    rows = [[op, *(cell(op, impl) for impl in impls)] for op in popcorn.KERNELS]
    show_table(f"Evidence on {arch}" + (" (this device)" if here else ""), ["op", *impls], rows)
