import gzip
import itertools
import json
import subprocess
import sys
import threading
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hub_server import REPO, Answer, as_json, refusal
from hub_setup import as_files, record, tree

from popcorn import KERNELS
from popcorn.bench.hub import intake
from popcorn.errors import CacheWarning
from popcorn.evidence import cache
from popcorn.evidence.segments import SCHEMA
from popcorn.evidence.store import PULL_FILE, last_pull, local_store, pulled_store

pytest_plugins = ["hub_setup"]
NEW = "records/softmax/new.parquet"


@pytest.fixture
def dataset(hub, tmp_path):
    """Its evidence makes `mine` the choice."""
    KERNELS["softmax"].register("mine")(lambda x: x.softmax(-1))
    files = as_files(tmp_path / "source", record(us=10.0), record("mine", us=1.0), record(op="swiglu"))
    hub.commit(files | {"README.md": b"a card"})
    return hub


@pytest.fixture
def refused(dataset, popcorn_says, local_cache):
    """Pulls a newer commit with these files added, expects a refusal, and checks that nothing changed."""
    popcorn_says("pull")
    local_store().append([record(rows=500)])

    def refused(files, code=1):
        dataset.commit(dataset.files | files)
        before = tree(local_cache)
        output = popcorn_says("pull", code=code)
        assert "nothing was pulled" in output and tree(local_cache) == before and choice().backend == "mine"
        return output

    return refused


def choice():
    KERNELS["softmax"]._router.look()
    return KERNELS["softmax"].explain(torch.ones(8, 64))


def parquet(table=None, metadata=SCHEMA.metadata, **changes):
    table = pa.Table.from_pylist([record().to_row() | changes], SCHEMA) if table is None else table
    pq.write_table(table.replace_schema_metadata(metadata), sink := pa.BufferOutputStream(), compression="zstd")
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("lfs", [True, False])
def test_a_running_program_uses_a_pull_and_local_records_overlay_it(dataset, popcorn_says, monkeypatch, lfs):
    dataset.lfs, dataset.private = lfs, True
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    assert choice().backend == "torch"
    assert f"{dataset.refs['main']}: 3 records of 2 ops" in popcorn_says("pull")
    assert choice().backend == "mine" and "(pulled)" in str(choice()) and not local_store().ops()
    assert dataset.count("/tree/") == 2 and dataset.count("GET /blobs") == 2 * lfs
    assert not any("Authorization" in headers for line, headers in dataset.requests if "/blobs/" in line)
    assert {json.loads(line)["source"] for line in popcorn_says("export").splitlines()} == {"pulled"}
    local_store().append([record("mine", us=100.0)])
    assert choice().backend == "torch"


def test_a_call_on_pulled_evidence_imports_no_client_and_no_parquet_reader(dataset, popcorn_says):
    popcorn_says("pull")
    program = """
import sys, torch
from popcorn.kernels import softmax
softmax(torch.ones(8, 64))
print(softmax.explain(torch.ones(8, 64)), {"huggingface_hub", "pyarrow", "submitit"} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "(pulled)" in output and output.strip().endswith("set()")


def test_the_pin_is_the_default_and_holds_only_for_its_own_repository(dataset, popcorn_says, monkeypatch, local_cache):
    monkeypatch.delenv("POPCORN_REPORTS_REPO")
    output = popcorn_says("pull", code=2)
    assert "--repo" in output and "POPCORN_REPORTS_REPO" in output and not dataset.requests and not local_cache.exists()
    pinned, newer = dataset.refs["main"], dataset.commit(dataset.files | {NEW: parquet()})
    monkeypatch.setattr("popcorn.bench.hub.default_dataset.REVISION", pinned)
    for repo, args, revision in [(REPO, [], pinned), ("lab/other", ["--repo", REPO], newer)] * 2:
        monkeypatch.setattr("popcorn.bench.hub.default_dataset.REPO", repo)
        popcorn_says("pull", *args)
        assert last_pull().revision == revision
    assert sum(path.is_dir() for path in (local_cache / "pulled").iterdir()) == 2


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["--repo", "lab/other"], 2, "there is no dataset lab/other"),
        (["--repo", "../../etc/x"], 2, "is not a repository's name"),
        (["--revision", "v9/\x1b[2J"], 2, "has no revision"),
        (["--revision", "empty"], 1, "holds no records"),
    ],
)
def test_a_pull_that_cannot_go_says_why(hub, popcorn_says, args, code, message):
    hub.commit({}, "empty")
    assert message in popcorn_says("pull", *args, code=code) and pulled_store() is None


def test_a_hub_that_is_closed_silent_or_garbled_is_an_error(hub, popcorn_says, monkeypatch):
    hub.private = True
    assert "HF_TOKEN" in popcorn_says("pull", code=2)
    hub.private, released = False, threading.Event()
    hub.faults["/tree/"] = lambda answer: Answer(body=b"<html>sign in")
    assert "JSONDecodeError" in popcorn_says("pull", code=3)
    monkeypatch.setattr("popcorn.bench.hub.remote._SILENCE_SECONDS", 0.05)
    hub.faults = {"/revision/": lambda answer: released.wait(60) and None}
    assert "Timeout" in popcorn_says("pull", code=3)
    released.set()
    monkeypatch.setattr("popcorn.bench.hub.remote._SILENCE_SECONDS", 60)
    hub.faults = {"/revision/": lambda answer: as_json({"id": REPO, "sha": "../../x"})}
    assert "is not a commit's id" in popcorn_says("pull", code=3)


def test_passing_faults_are_retried_and_a_moving_branch_does_not_mix_commits(dataset, popcorn_says):
    def once(fault):
        faults = [fault]
        return lambda answer: faults.pop()(answer) if faults else None

    wanted = dataset.refs["main"]
    dataset.faults = {
        "/revision/": once(lambda answer: refusal(503, "busy")),
        "/tree/": once(lambda answer: dataset.commit({}) and None),
        "/resolve/": once(lambda answer: refusal(429, "slow down")),
        "/blobs/": once(lambda answer: Answer(body=answer.body[:100], length=len(answer.body))),
    }
    assert f"{wanted}: 3 records" in popcorn_says("pull") and choice().backend == "mine"


def test_a_bad_download_leaves_the_old_cache_working(dataset, refused):
    def packed(answer):
        return Answer(body=gzip.compress(gzip.compress(bytes(2**24))), headers={"Content-Encoding": "gzip, gzip"})

    for fault, code, message in [
        (lambda answer: Answer(body=answer.body[:100], length=len(answer.body)), 3, "was interrupted"),
        (lambda answer: Answer(body=answer.body[::-1]), 1, "does not match its checksum"),
        (lambda answer: Answer(body=itertools.repeat(bytes(4096))), 1, "is larger than"),
        (packed, 1, "does not match its checksum"),
        (lambda answer: refusal(503, "busy"), 3, "503"),
    ]:
        dataset.faults["/blobs/"] = fault
        assert message in refused({}, code)


def test_a_bad_file_leaves_the_old_cache_working(refused):
    for content, message in [
        (parquet()[:-100], "is not a Parquet file"),
        (parquet(metadata={"popcorn.format": "2"}), "has the newer format 2: upgrade"),
        (parquet(metadata={}), "has no popcorn.format"),
        (parquet(pa.table({"op": [1]})), "its columns are not a record's"),
        (parquet(op="../../outside"), "a bad value in 'op'"),
        (bytes(2**24 + 1), "over the limit of 16 MiB"),
    ]:
        output = refused({NEW: content})
        assert message in output and NEW in output


def test_a_dataset_that_is_too_large_as_a_whole_is_refused(refused, monkeypatch):
    for limit in ("remote.MOST_FILES", "remote.MOST_BYTES", "intake.MOST_OP_BYTES", "intake.MOST_UNPACKED_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(f"popcorn.bench.hub.{limit}", 3)
            assert "over the limit" in refused({})


def test_a_small_file_that_unpacks_to_a_terabyte_is_refused(refused):
    repeated = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), 2**20), ["x" * 2**20])
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"reason": repeated}), sink, compression="zstd", store_schema=False, write_statistics=False)
    bomb = sink.getvalue().to_pybytes()
    assert len(bomb) < 2**21 and "unpacks to over the limit" in refused({NEW: bomb})


@pytest.mark.parametrize(
    "change",
    [
        {"impl": "os.system('x')"},
        {"model": "\x1b]0;title\x07"},
        {"device": "../.."},
        {"kind": ""},
        {"library": "1" * 5000},
        {"status": "great"},
        {"reason": None},
        {"dims": [("hidden", -1)]},
        {"dims": [("hidden", None)]},
        {"dtypes": [("x", "load")]},
        {"options": [("eps", "__import__('os')")]},
        {"host_us": float("nan")},
        {"host_us": 0.0},
        {"host_spread_us": None},
        {"deviations": [None]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_value_that_dispatch_could_not_use_is_refused(change):
    row = record().to_row()
    assert intake.checked("softmax", row).to_row() == row
    with pytest.raises(ValueError):
        intake.checked("softmax", row | change)


def test_names_and_text_from_the_hub_are_only_data(dataset, popcorn_says, tmp_path, local_cache):
    hostile = ["records/../../out.parquet", f"{tmp_path}/out.parquet", "records/a\\..\\b/x.parquet"]
    hostile += ["records/softmax/../../../out.parquet", "records/\x1b[2J/x.parquet", "records/os.path/x.parquet"]
    failure = record("mine", status="fail", reason="[bold]<b>\x1b[31m$(id)\x9b", timing=None)
    failure = replace(failure, environment=failure.environment._replace(device="a/../../../out"))
    forged = cache.encode(cache.summarise([record("mine", us=0.001)]), {})
    files = dict.fromkeys(hostile, parquet()) | {"cache/softmax.jsonl": forged, "records/softmax/run.py": b"1 / 0"}
    dataset.commit(dataset.files | files | {NEW: parquet(**failure.to_row())})
    before = tree(tmp_path)
    output = popcorn_says("pull")
    assert "ignored 6 files" in output and "\x1b" not in output and dataset.count("/resolve/") == 3
    made = {name.removeprefix(f"cache/pulled/{last_pull().folder}/") for name in tree(tmp_path).keys() - before}
    folders = {"cache", "cache/pulled", "records/softmax", "records/swiglu"}
    assert {name.rpartition("/")[0] for name in made} == folders and not any("new" in name for name in made)
    assert choice().backend == "torch" and "[bold]<b>$(id)" in popcorn_says("explain", "softmax", "rows=8", "hidden=64")


def test_a_tampered_cache_is_not_believed_and_the_next_pull_repairs_it(dataset, popcorn_says, local_cache):
    popcorn_says("pull")
    assert "Already up to date" in popcorn_says("pull") and dataset.count("/resolve/") == 2
    path = pulled_store().cache_path("softmax")
    path.write_bytes(path.read_bytes().replace(b"[1.0,", b"[99.0,"))
    with pytest.warns(CacheWarning, match="is damaged"):
        assert choice().backend == "mine"
    assert "Pulled" in popcorn_says("pull") and b"99.0" not in pulled_store().cache_path("softmax").read_bytes()

    for change, message in [({"folder": "../../source"}, "`popcorn pull` again"), ({"format": 2}, "newer format")]:
        (local_cache / PULL_FILE).write_text(json.dumps(last_pull()._asdict() | change))
        with pytest.warns(CacheWarning, match=message):
            assert choice().backend == "torch"
        assert "Pulled" in popcorn_says("pull") and choice().backend == "mine"


def test_a_killed_pull_changes_nothing_and_two_at_once_take_turns(dataset, popcorn_says, local_cache):
    def start():
        command = [sys.executable, "-m", "popcorn.bench", "pull"]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    popcorn_says("pull")
    old, new = last_pull(), dataset.commit(dataset.files | {NEW: parquet()})
    downloading, released = threading.Event(), threading.Event()
    dataset.faults["/blobs/"] = lambda answer: downloading.set() or (released.wait(600) and None)
    with start() as doomed:
        assert downloading.wait(600)
        doomed.kill()
    assert last_pull() == old and choice().backend == "mine"

    downloading.clear()
    with start() as first:
        assert downloading.wait(600)
        threading.Timer(1, released.set).start()
        assert "Already up to date" in popcorn_says("pull")
        assert f"Pulled {REPO} at {new}" in first.communicate(timeout=600)[0]
    assert {path.name for path in (local_cache / "pulled").iterdir() if path.is_dir()} == {
        old.folder,
        last_pull().folder,
    }
