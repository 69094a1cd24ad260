import json
import random
import shutil
import warnings
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy import inputs, new_op, record, store_times

import popcorn
from popcorn.evidence import cache
from popcorn.evidence.record import Record, distinct
from popcorn.evidence.store import Store, local_store
from popcorn.measure.faults import describe

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


def newer(path):
    if path.suffix == ".jsonl":
        path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    else:
        pq.write_table(pq.read_table(path).replace_schema_metadata({"popcorn.format": "2"}), path)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-40]),
    "noise": lambda path: path.write_bytes(random.Random(0).randbytes(999)),
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"pass", b"fail")),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "newer": newer,
}


def cache_warnings(action):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        action()
    return [str(w.message) for w in given if w.category is popcorn.CacheWarning]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["cache/*.jsonl", "records/*/*.parquet"])
def test_a_damaged_file_gives_one_warning_and_never_breaks_a_call(local_cache, pattern, damage):
    store_times(new_op("a"), torch=10, a=1)
    local_store().entries("scale")
    (path,) = local_cache.glob(pattern)
    DAMAGE[damage](path)
    left = path.is_file() and path.read_bytes()
    op = new_op("a")
    (message,) = cache_warnings(lambda: [op(*inputs(rows)) for rows in (8, 9)])
    assert str(path) in message and ("upgrade" if damage == "newer" else "delete") in message
    assert op.calls == (["a", "a"] if path.suffix == ".jsonl" else [])
    if damage == "newer" or path.suffix == ".parquet":
        assert left == (path.is_file() and path.read_bytes())


def test_records_that_cannot_be_stored_still_count_in_this_process(local_cache):
    local_cache.write_text("a file where the folder should be")
    op = new_op("a")
    (message,) = cache_warnings(lambda: [op.benchmark(*inputs(rows), backend="a") for rows in (8, 9)])
    assert str(local_cache) in message and "POPCORN_CACHE_DIR" in message
    assert next(c for c in op.explain(*inputs()).candidates if c.impl.name == "a").timed_by


def test_format_1_opens_whole(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "copy")
    stored = Store(tmp_path / "copy")
    records, path = stored.records("softmax"), stored.cache_path("softmax")
    assert len(records) == 344 and {r.status for r in records} == {"pass", "fail"}
    assert [Record.from_row(r.to_row()) for r in records] == records
    entries = cache.decode(path, path.read_bytes())[0]
    assert sorted(map(json.dumps, entries)) == sorted(map(json.dumps, cache.summarise(records)))
    assert stored.problems == []


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.data())
def test_the_cache_ignores_order_and_repeats(data):
    op = new_op("a")
    runs = data.draw(st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["pass", "fail", "crash"])), max_size=8))
    records = [record(op, "a", rows, status=status, us=rows) for rows, status in runs]
    shuffled = data.draw(st.permutations(records * 2))
    assert distinct(shuffled) == distinct(records) and len(distinct(records)) == len(records)
    assert cache.encode(cache.summarise(shuffled), {}) == cache.encode(cache.summarise(records), {})


def test_reasons_hold_no_folders_or_terminal_codes():
    error = OSError("\x1b[91mcannot open\x1b[0m '/home/someone/src/kernel.py'\n at 1/2")
    assert describe(error) == "OSError: cannot open 'kernel.py' at 1/2"
