"""What the tools stored in each released format still opens."""

import shutil
from pathlib import Path

import pytest

from popcorn.bench.cluster.submission import Submission
from popcorn.bench.loop.history import History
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
