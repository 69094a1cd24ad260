import json
import os
import random
import shutil
import signal
import warnings
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from toy import inputs, new_op, record, store_times

import popcorn
from popcorn import notices
from popcorn.evidence import cache
from popcorn.evidence.files import write_atomically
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
    "nested": lambda path: path.write_text("[" * 100_000),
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


OPTIONAL = {"autocast", "first_call_s", "host_us", "busy_us", "busy_spread_us", "peak_bytes", "held_bytes", "repeats"}


def assert_one_warning_and_a_runs(path):
    op, (x, weight) = new_op("a"), inputs()
    (message,) = cache_warnings(lambda: [assert_close(op(x, weight), 2 * x * weight) for _ in range(2)])
    assert str(path) in message and op.calls == ["a", "a"]
    notices._given.clear()


def test_a_record_with_a_null_or_mistyped_field_costs_no_other(local_cache):
    store_times(new_op("a"), torch=10, a=1)
    (path,) = local_cache.glob("records/*/*.parquet")
    table, good = pq.read_table(path), local_store().records("scale")
    bad = record(new_op("a"), "a", rows=99, us=1).to_row()
    inner = [{"dims": {"...": None}}, {"options": {"gain": "[" * 100_000}}, {"grad": [None]}, {"status": "won"}]
    inner += [{"kind": ""}, {"host_us": float("nan")}]
    for change in [*({column: None} for column in bad.keys() - OPTIONAL), *inner]:
        pq.write_table(pa.concat_tables([pa.Table.from_pylist([bad | change], table.schema), table]), path)
        assert_one_warning_and_a_runs(path)
        assert local_store().records("scale") == good, change
    pq.write_table(table, path)
    for column, value in {"tokens": "8", "kind": 3, "host_us": "fast", "huge": 0.5}.items():
        place, other = table.column_names.index(column), path.with_name("other.parquet")
        pq.write_table(table.slice(0, 1).set_column(place, column, pa.array([value])), other)
        assert_one_warning_and_a_runs(other)


def with_each_part_spoilt(value):
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            for spoilt in with_each_part_spoilt(value[key]):
                (changed := value.copy())[key] = spoilt
                yield changed
    elif value is not None:
        yield from (None, 3 if isinstance(value, str) else "3")


def test_a_cache_with_a_sound_checksum_and_a_bad_field_is_rebuilt(local_cache):
    store_times(new_op("a"), torch=10, a=1)
    local_store().entries("scale")
    sound = (path := local_cache / "cache" / "scale.jsonl").read_text()
    head, line = map(json.loads, sound.splitlines())
    for body in ["[" * 100_000, *map(json.dumps, with_each_part_spoilt(line))]:
        path.write_text(json.dumps(head | {"crc32": zlib.crc32(body.encode())}) + "\n" + body)
        assert_one_warning_and_a_runs(path)
        assert path.read_text() == sound


@pytest.mark.parametrize(
    "content", ["[" * 100_000, '{"format": 1, "repo": null, "revision": "", "digest": "", "folder": "F"}'], ids=len
)
def test_a_damaged_pointer_to_a_pull_costs_only_the_pull(local_cache, content):
    store_times(new_op("a"), torch=10, a=1)
    (local_cache / "pulled" / ("0" * 32)).mkdir(parents=True)
    (path := local_cache / "pulled" / "current.json").write_text(content.replace("F", "0" * 32))
    assert_one_warning_and_a_runs(path)


def test_a_killed_writers_draft_is_cleared_and_a_live_ones_is_not(local_cache):
    folder = local_cache / "records" / "scale"
    if not (writer := os.fork()):
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGSTOP)
        try:
            write_atomically(folder / "never.parquet", b"half")
        finally:
            os._exit(1)
    try:
        os.waitpid(writer, os.WUNTRACED)
        (live,) = folder.iterdir()
        names = (f".{'a' * 32}.tmp", f".{'b' * 32}-elsewhere-{2**29}.tmp", ".mine.tmp")
        old, recent, foreign = (folder / name for name in names)
        for path in (old, recent, foreign):
            path.touch()
        for path in (old, live, foreign):
            os.utime(path, (0, 0))
        new_op()(*inputs())
        assert set(folder.iterdir()) == {live, recent, foreign}
    finally:
        os.kill(writer, signal.SIGKILL)
        os.waitpid(writer, 0)
    new_op()(*inputs())
    assert set(folder.iterdir()) == {recent, foreign}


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
