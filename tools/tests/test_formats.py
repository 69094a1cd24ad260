"""What the tools stored in each released format still opens."""

import json
import shutil
from pathlib import Path

import pytest

from popcorn.bench.cluster.submission import Submission
from popcorn.bench.loop.history import History
from popcorn.bench.terminal import CommandError
from popcorn.evidence.store import last_pull, pulled_store


@pytest.fixture
def format_1(local_cache):
    return Path(shutil.copytree(Path(__file__).parent / "fixtures" / "format-1", local_cache))


def test_a_pull(format_1):
    store = pulled_store()
    assert last_pull().repo == "lab/evidence" and len(store.records("softmax")) == 344
    assert store.entries("softmax") and store.problems == []


def test_the_loops_history(format_1):
    history = History.of("swiglu", "AMD EPYC")
    [attempt] = history.attempts()
    assert attempt.outcome == "wrong" and "a * b" in history.saved(attempt).read_text()


def test_a_submission(format_1):
    submission = Submission.read(format_1 / "submit")
    assert [submission.job(shard) for shard in submission.shards] == ["7_0", "7_1"]


@pytest.mark.parametrize("name", ["attempt.json", "submission.json"])
def test_one_that_is_nested_or_has_a_mistyped_field_is_named_as_damaged(format_1, name):
    (path,) = format_1.rglob(name)
    fields = json.loads(path.read_text())
    read = History.of("swiglu", "AMD EPYC").attempts if name == "attempt.json" else lambda: Submission.read(path.parent)
    spoilt = [fields | {key: [None] if value is None else None} for key, value in fields.items()]
    for text in ["[" * 100_000, *map(json.dumps, spoilt)]:
        path.write_text(text)
        with pytest.raises(CommandError, match=f"{name} is damaged"):
            read()
