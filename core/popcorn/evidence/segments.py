"""Records on disk: immutable Parquet files. The call path imports this only when a cache is out of date."""

import contextlib
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from popcorn.evidence.field_types import DAMAGE
from popcorn.evidence.files import write_atomically
from popcorn.evidence.record import FORMAT_VERSION, Record, usable

_TEXT, _REAL, _INTEGER, _FLAG = pa.string(), pa.float64(), pa.int64(), pa.bool_()
_DEVIATION = pa.struct({"tensor": _TEXT, "trial": _TEXT, "measure": _TEXT, "error": _REAL, "budget": _REAL})
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("op", "impl", "status", "reason", "device", "model", "arch", "torch", "triton"), _TEXT),
        "library": _TEXT,
        "dims": pa.map_(_TEXT, _INTEGER),
        "dtypes": pa.map_(_TEXT, _TEXT),
        "options": pa.map_(_TEXT, _TEXT),
        "grad": pa.list_(_TEXT),
        **dict.fromkeys(("autocast", "kind", "shape_class"), _TEXT),
        **dict.fromkeys(("tokens", "elements"), _INTEGER),
        **dict.fromkeys(("huge", "thorough", "breach"), _FLAG),
        "deviations": pa.list_(_DEVIATION),
        **dict.fromkeys(("first_call_s", "host_us", "host_spread_us", "busy_us", "busy_spread_us"), _REAL),
        **dict.fromkeys(("peak_bytes", "held_bytes"), _INTEGER),
        **dict.fromkeys(("reference_fingerprint", "impl_fingerprint"), _TEXT),
        **dict.fromkeys(("judge_version", "created_ns"), _INTEGER),
        # A file may lack it.
        "repeats": _FLAG,
    },
    metadata={"popcorn.format": str(FORMAT_VERSION)},
)


def write(folder: Path, records: Sequence[Record]) -> Path:
    """Writes records of one op and environment. The name comes from the content, so writers never collide."""
    rows = [record.to_row() for record in records]
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), sink, compression="zstd", write_page_checksum=True)
    place = records[0].environment
    label = re.sub(r"[^a-z0-9.]+", "-", f"{place.device} torch {place.torch}".lower())
    path = folder / f"{label}-{hashlib.sha256(repr(rows).encode()).hexdigest()[:16]}.parquet"
    write_atomically(path, sink.getvalue().to_pybytes())
    return path


def read(path: Path, content: bytes) -> tuple[list[Record], str | None]:
    """The sound records, and what is wrong with the rest of the file."""
    remedy = "delete it, then run `popcorn fill` to measure again"
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        if (version := int(file.schema_arrow.metadata[b"popcorn.format"])) > FORMAT_VERSION:
            return [], f"{path} has the newer format {version}: upgrade popcorn-dispatch to read it"
        rows = file.read(use_threads=False).to_pylist()
    except (pa.ArrowException, OSError, *DAMAGE):
        return [], f"{path} is damaged: {remedy}"
    records = []
    for row in rows:
        with contextlib.suppress(*DAMAGE):
            records.append(usable(Record.from_row(row)))
    lost = len(rows) - len(records)
    return records, f"{path} has {lost} of its {len(rows)} records damaged: {remedy}" if lost else None
