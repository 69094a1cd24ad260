"""Turns files that somebody else wrote into records, or refuses them."""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from huggingface_hub.hf_api import RepoFile

from popcorn.bench.hub import unpacked_size
from popcorn.bench.hub.remote import Remote
from popcorn.bench.terminal import CommandError, Exit
from popcorn.evidence.record import FORMAT_VERSION, Record, Status, distinct, scrub
from popcorn.evidence.segments import SCHEMA

# For each op, where each of its files in the repository lies on this machine.
Files = dict[str, dict[str, Path]]

MOST_OP_BYTES = 2**25
MOST_UNPACKED_BYTES = 2**30
_UNPACKING_SECONDS = 300
_LONGEST_TEXT = 2000
_LARGEST_NUMBER = 2**62
_MAY_BE_NULL = {"autocast", "first_call_s", "host_us", "host_spread_us", "busy_us", "busy_spread_us"}
_MAY_BE_NULL |= {"peak_bytes", "held_bytes", "repeats"}
_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# `device` and `torch` also make up the name of the file that holds a record.
_SHAPES = {"impl": r"\w[\w.:-]{0,199}", "device": r"[A-Za-z0-9].{0,99}", "torch": r".{0,99}", "kind": r".*grad"}


def download(remote: Remote, listed: Mapping[str, Sequence[RepoFile]], scratch: Path) -> Files:
    saved: Files = {op: {} for op in listed}
    for number, (op, file) in enumerate((op, file) for op, files in listed.items() for file in files):
        saved[op][file.path] = scratch / f"{number}.download"
        saved[op][file.path].write_bytes(remote.download(file))
    return saved


def read(saved: Files) -> Iterator[tuple[str, list[Record]]]:
    """Each op's records, in turn."""
    require_small_unpacked(saved)
    for op, files in saved.items():
        yield op, distinct(record for name, path in files.items() for record in _read(op, name, path))


def require_small_unpacked(by_op: Files) -> None:
    sizes = _unpacked_sizes([path for files in by_op.values() for path in files.values()])
    total = 0
    for op, files in by_op.items():
        held = 0
        for name, path in files.items():
            if (size := sizes.get(path, unpacked_size.DAMAGED)) == unpacked_size.DAMAGED:
                raise CommandError(f"{name} is damaged, or is not a Parquet file", Exit.FAILED)
            if (held := held + size) > MOST_OP_BYTES:
                raise CommandError(
                    f"{name} unpacks to over the limit of {MOST_OP_BYTES >> 20} MiB for {op}", Exit.FAILED
                )
        if (total := total + held) > MOST_UNPACKED_BYTES:
            raise CommandError(f"the records unpack to over the limit of {MOST_UNPACKED_BYTES >> 20} MiB", Exit.FAILED)


def _unpacked_sizes(paths: Sequence[Path]) -> dict[Path, int]:
    """A file that kills the reader has no size, nor have those after it."""
    if not paths:
        return {}
    # Arrow's usual allocator reserves more address space than the limit allows.
    variables = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "PYTHONPATH": os.pathsep.join(sys.path)}
    command, names = [sys.executable, "-P", unpacked_size.__file__], json.dumps(list(map(str, paths)))
    try:
        done = subprocess.run(
            command, input=names, env=variables, capture_output=True, text=True, timeout=_UNPACKING_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise CommandError(f"the records take over {_UNPACKING_SECONDS} s to unpack", Exit.FAILED) from None
    _, ready, sizes = done.stdout.partition("ready\n")
    if not ready:
        raise CommandError(f"the reader of Parquet files did not start: {done.stderr[-300:]}", Exit.CANNOT_RUN)
    return dict(zip(paths, map(int, sizes.split()), strict=False))


def _read(op: str, name: str, path: Path) -> list[Record]:
    try:
        file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
        if not (version := (file.schema_arrow.metadata or {}).get(b"popcorn.format", b"")).isdigit():
            raise ValueError("it has no popcorn.format")
        if int(version) > FORMAT_VERSION:
            raise CommandError(f"{name} has the newer format {int(version)}: upgrade popcorn-dispatch", Exit.FAILED)
        if not any(map(file.schema_arrow.equals, (SCHEMA, SCHEMA.remove(SCHEMA.get_field_index("repeats"))))):
            raise ValueError("its columns are not a record's")
        batches = file.iter_batches(1024, use_threads=False)
        return [checked(op, row) for batch in batches for row in batch.to_pylist()]
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        raise CommandError(f"{name} is damaged: {str(error)[:200]}", Exit.FAILED) from error


def checked(op: str, row: dict[str, Any]) -> Record:
    """Raises ValueError unless dispatch can compute with every number, and print every text."""
    if isinstance(row["reason"], str):
        row = row | {"reason": "".join(filter(str.isprintable, scrub(row["reason"][:_LONGEST_TEXT])))}
    for column, value in row.items():
        if not (value is None and column in _MAY_BE_NULL) and not _is_well_formed(value, finite=column != "deviations"):
            raise ValueError(f"a record has a bad value in {column!r}")
    record = Record.from_row(row)
    case, timing = record.case, record.timing
    rules = {column: bool(re.fullmatch(shape, row[column])) for column, shape in _SHAPES.items()} | {
        "op": record.op == op,
        "status": record.status in get_args(Status),
        "dtypes": _DTYPES.issuperset(case.dtypes.values()),
        "autocast": case.autocast is None or case.autocast in _DTYPES,
        "host_spread_us": timing is None or timing.host_spread_us is not None,
        "host_us": timing is None or timing.host_us > 0,
    }
    if broken := [column for column, holds in rules.items() if not holds]:
        raise ValueError(f"a record has a bad value in {broken[0]!r}")
    return record


def _is_well_formed(value: Any, finite: bool) -> bool:
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT and value.isprintable()
    if isinstance(value, int | float):
        # The error against a truth of zero is infinite.
        return 0 <= value <= _LARGEST_NUMBER or not (finite or math.isfinite(value))
    if isinstance(value, dict):
        value = list(value.items())
    return isinstance(value, list | tuple) and all(_is_well_formed(item, finite) for item in value)
