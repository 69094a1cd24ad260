from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub_server import REPO, TOKEN, refusal
from hub_setup import as_files, record, tree

from popcorn import KERNELS
from popcorn.bench.hub.privacy import Censor
from popcorn.evidence.store import Store, local_store, pulled_store

pytest_plugins = ["hub_setup"]


@pytest.fixture(autouse=True)
def writer(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("getpass.getuser", lambda: "alice")
    monkeypatch.setattr("socket.gethostname", lambda: "gpu-box.lab.example")


def published(hub):
    files = [content for name, content in hub.files.items() if name.endswith(".parquet")]
    return [row for content in files for row in pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()]


@pytest.mark.parametrize("transfer", ["PUT /blobs", "POST /v1/xorbs", None], ids=["lfs", "xet", "git"])
def test_what_is_published_comes_back_from_the_printed_revision(hub, popcorn_says, monkeypatch, transfer):
    hub.lfs = transfer is not None
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", transfer != "POST /v1/xorbs")
    records = [record(), record(rows=9, status="fail", reason="the output is wrong", timing=None)]
    local_store().append([*records, record(op="swiglu")])
    revision = popcorn_says("publish").split()[-1]
    assert revision == hub.refs["main"] and len(hub.commits) == 2 and (not transfer or hub.count(transfer))
    hub.commit({})
    assert "3 records of 2 ops" in popcorn_says("pull", "--revision", revision)
    assert pulled_store().records("softmax") == records


def test_publishing_adds_only_what_is_new_and_keeps_other_peoples_records(hub, popcorn_says, tmp_path):
    theirs, first, second = record(rows=1), record(rows=2), record(rows=3)
    hub.commit(before := as_files(tmp_path / "theirs", theirs) | {"README.md": b"a card"})
    Store(tmp_path / "a").append([first, theirs])
    revision = popcorn_says("publish", tmp_path / "a").split()[-1]
    again = popcorn_says("publish", tmp_path / "a")
    assert "already has these 2 records" in again and again.split()[-1] == revision == hub.refs["main"]
    Store(tmp_path / "b").append([first, second])
    popcorn_says("publish", tmp_path / "a", "--repo", REPO, tmp_path / "b")
    assert sorted(row["tokens"] for row in published(hub)) == [1, 2, 3] and before.items() <= hub.files.items()


def test_published_records_hold_no_user_host_or_path(hub, popcorn_says, tmp_path, local_cache):
    KERNELS["softmax"].register("alice_v2")(lambda x: x.softmax(-1))
    base, stale = record(), record(rows=7)
    crash = "OSError: cannot open /home/bob/my files/k.so on node17 as carol"
    local_store().append(
        [
            record(rows=1, status="crash", reason=crash, timing=None),
            record(rows=2, status="fail", reason=f"Alice saw {tmp_path}/x on gpu-box", timing=None),
            record("alice_v2", rows=3),
            replace(base, case=base.case._replace(options={"table": "/data/bob/table.pt"})),
            record(rows=5, library="1.0+gpu-box.3"),
            replace(stale, fingerprints=stale.fingerprints._replace(reference="old")),
        ]
    )
    before = tree(local_cache)
    output = popcorn_says("publish")
    assert "left out 3 records: a name" in output and "left out 1 records: they are stale" in output
    assert [row["reason"] for row in published(hub)] == ["OSError", "[name] saw [hidden] on [name]"]
    sent = repr([published(hub), list(hub.files), hub.message, [(line, dict(sent)) for line, sent in hub.requests]])
    assert not [word for word in ("alice", "bob", "carol", "gpu-box", "node17", tmp_path.name) if word in sent.lower()]
    assert tree(local_cache) == before


@pytest.mark.parametrize(
    ("status", "reason", "public"),
    [
        ("crash", "one token: CompileFailed: ptxas: node17", "one token: CompileFailed"),
        ("oom", "while timing: OutOfMemoryError: process 7 of carol", "while timing: OutOfMemoryError"),
        ("crash", "the worker ended with signal 6 (Aborted): node17: x", "the worker ended with signal 6 (Aborted)"),
        ("skip", "one token: the reference raises KeyError: 'carol'", "one token: the reference raises KeyError"),
        ("timeout", "no answer in 300 s", "no answer in 300 s"),
        ("fail", "eps=0.1: the output is wrong: error 0.5, budget 0.1", None),
        ("fail", r"C:\Users\carol\k.py carol@node17 10.0.0.7", "[hidden] [hidden] [hidden]"),
    ],
)
def test_a_reason_keeps_popcorns_own_words_and_drops_what_they_quote(status, reason, public):
    assert Censor().cleaned(record(status=status, reason=reason)).reason == (public or reason)


def test_out_writes_what_would_be_uploaded_and_needs_no_hub(hub, popcorn_says, tmp_path):
    local_store().append([record(status="crash", reason="OSError: /home/alice", timing=None)])
    popcorn_says("publish", "--out", tmp_path / "review")
    assert not hub.requests
    popcorn_says("publish")
    assert hub.files == tree(tmp_path / "review") | {".gitattributes": hub.files[".gitattributes"]}


@pytest.mark.parametrize(
    ("variables", "args", "code", "message"),
    [
        ({"HF_TOKEN": ""}, [], 3, "set HF_TOKEN"),
        ({"HF_TOKEN": "hf_revoked"}, [], 3, "the token was refused"),
        ({"HF_TOKEN": "hf_reader"}, [], 3, "You need a write token"),
        ({"POPCORN_REPORTS_REPO": ""}, [], 2, "--repo"),
        ({}, ["--repo", "lab/other"], 2, "there is no dataset lab/other"),
        ({}, ["--revision", "nope"], 2, "has no revision 'nope'"),
        ({}, ["no/such/folder"], 2, "is not a folder"),
        ({"POPCORN_CACHE_DIR": "/no/such/folder"}, [], 2, "no records to publish"),
    ],
)
def test_a_publish_that_cannot_go_says_why(hub, popcorn_says, monkeypatch, variables, args, code, message):
    local_store().append([record()])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    output = popcorn_says("publish", *args, code=code)
    assert message in output and "hf_re" not in output and len(hub.commits) == 1


def test_nothing_is_committed_unless_all_of_it_can_be(hub, popcorn_says, monkeypatch):
    (path, _) = local_store().append([record(), record(op="swiglu")])
    hub.faults["PUT"] = lambda answer: refusal(500, "disk full")
    assert "Error while uploading" in popcorn_says("publish", code=3)
    hub.faults.clear()
    with monkeypatch.context() as patch:
        patch.setattr("popcorn.bench.hub.remote.MOST_BYTES", 1000)
        assert "over the limit" in popcorn_says("publish", code=1)
    path.write_bytes(b"cut")
    assert "nothing was published" in popcorn_says("publish", code=1) and len(hub.commits) == 1
