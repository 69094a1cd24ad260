import json
import random
import runpy
from dataclasses import replace

import pytest
import torch

import popcorn
from popcorn.bench import cli, roofline
from popcorn.bench.loop import nsight
from popcorn.bench.loop.decision import ROUNDS, Laps, compare
from popcorn.bench.loop.sources import Sources
from popcorn.declare.plan import usual_case
from popcorn.evidence.environment import Environment
from popcorn.evidence.record import Timing
from popcorn.evidence.store import local_store
from popcorn.implementations import catalog


def laps(theirs, ours, calls=None):
    return Laps(
        "case", "torch", calls, *([side] * ROUNDS if isinstance(side, int) else side for side in (theirs, ours))
    )


@pytest.mark.parametrize(
    ("cases", "wins"),
    [
        ([laps(100, 95)], True),
        ([laps(100, 99)], False),
        ([laps(100, [50] * 14 + [900] * 2)], True),
        ([laps(100, [50] * 13 + [101] * 3)], False),
        ([laps([100, 300] * 8, [90, 270] * 8)], True),
        ([laps(10, 20), laps(1000, 500)], False),
        ([laps(10, 20, calls=1), laps(1000, 500, calls=1)], True),
        ([laps(10, 20, calls=99), laps(1000, 500, calls=1)], False),
    ],
)
def test_the_decision(cases, wins):
    assert compare(cases).wins is wins


def test_luck_rarely_keeps_an_equal_candidate_but_noise_does_not_hide_a_gain():
    draws = random.Random(0)

    def kept(mean):
        sides = [
            [[each * draws.lognormvariate(0, 0.1) for _ in range(ROUNDS)] for each in (1, mean)] for _ in range(999)
        ]
        return sum(compare([laps(*pair, calls=1)]).wins for pair in sides)

    assert kept(1.0) <= 3 and kept(0.7) > 980


def test_sources_follow_imports_and_named_files(tmp_path):
    files = {
        "k.py": b"import json, a\ndef f():\n    from p.q import r\n    return 'k.cu', '../out.json'",
        "a.py": b"",
        "k.cu": b"",
        "p/__init__.py": b"",
        "p/q.py": b"from . import s\nfrom .t import u",
        "p/s.py": b"",
        "p/t.py": b"import a",
    }
    Sources("k.py", files | {"json.py": b"", "other.py": b"", "../out.json": b""}).write(tmp_path / "in")
    found = Sources.read(tmp_path / "in" / "k.py")
    assert found.files == files
    assert replace(found, files=files | {"p/t.py": b"'''Doc.'''\nimport a  # why"}).code == found.code
    assert replace(found, files=files | {"k.cu": b"x"}).code != found.code


def test_restoring_loses_nothing_that_was_written_after_the_attempt_was_saved(tmp_path):
    Sources("k.py", {"k.py": b"rejected", "h.py": b"later"}).write(tmp_path)
    (tmp_path / "k.py").chmod(0o750)
    best = Sources("k.py", {"k.py": b"best", "h.py": b"best"})
    best.restore(tmp_path, Sources("k.py", {"k.py": b"rejected"}), tmp_path / "refuge")
    contents = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert contents == best.files | {"refuge/h.py": b"later"}
    assert (tmp_path / "k.py").stat().st_mode & 0o777 == 0o750


def test_start_writes_a_candidate_and_overwrites_nothing(tmp_path):
    words = ["loop", "start", "swiglu", "--from", "torch", "--impl", str(file := tmp_path / "mine.py")]
    assert cli.main(words) == 0
    swiglu, x = popcorn.KERNELS["swiglu"], torch.randn(3, 4)
    before = swiglu.definition.implementations
    try:
        runpy.run_path(file)
        assert torch.equal(swiglu(x, x + 1, backend="loop"), swiglu.reference(x, x + 1))
    finally:
        swiglu.definition.implementations = before
    file.write_text("mine")
    assert cli.main(words) == 2 and file.read_text() == "mine"


def test_nsight_computes_report_is_read():
    """The layout is that of `ncu --import` 2026.1 on one of its samples."""
    metrics = [
        "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
        "gpu__time_duration.sum",
        "launch__registers_per_thread",
        "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    ]
    rows = [
        ["ID", "Kernel Name", "Block Size", "Grid Size", *metrics],
        ["", "", "", "", "%", "ns", "register/thread", "%"],
        ["0", "add(int, float *)", "(256, 1, 1)", "(64, 1, 1)", "88.35", "89,856", "16", "n/a"],
    ]
    report = "==PROF== Connected\n==WARNING== Few\n" + "\n".join(",".join(map(json.dumps, row)) for row in rows)
    assert nsight.launches(report) == [("add(int, float *)", "(64, 1, 1)", "(256, 1, 1)", 89856, 88.35, None, None, 16)]
    assert nsight.messages(report) == ["==WARNING== Few"]


@pytest.fixture
def targets(monkeypatch, capsys):
    """Made-up records of a device that moves 1000 bytes a microsecond."""
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")
    monkeypatch.setitem(roofline.DEVICE_RATES, "Toy", roofline.Rates(1000, None, "a test"))

    def store(op, impl, busy_us, **changes):
        definition = popcorn.KERNELS[op].definition
        if impl != "torch":
            popcorn.KERNELS[op].register(impl)(lambda x: x)
        case = usual_case(definition.spec, {"...": 10, "hidden": 100}, "float32", False)
        record = definition.record(definition.named(impl), case, torch.device("cpu"), "pass", "")
        record = replace(
            record,
            thorough=True,
            environment=Environment("Toy", "Toy", "sm_0", "2", ""),
            timing=Timing(1, 0, busy_us, 0),
        )
        local_store().append([replace(record, **changes)])
        return record

    before = popcorn.KERNELS["softmax"].definition.implementations
    store("swiglu", "torch", 42)
    store("softmax", "torch", 90)
    fast = store("softmax", "fast", 28)
    store("softmax", "stale", 9, fingerprints=fast.fingerprints._replace(reference="older"))
    store("softmax", "broken", 10)
    store("softmax", "broken", 10, status="fail", breach=True, timing=None, kind="x:float16 no_grad")

    def targets(*words):
        assert cli.main(["loop", "targets", *map(str, words)]) == 0
        return capsys.readouterr().out

    yield targets
    popcorn.KERNELS["softmax"].definition.implementations = before


def test_targets_ranks_by_the_fastest_usable_time_over_the_floor(targets):
    loaded = set(catalog.loaded)
    found = json.loads(targets("--json"))
    ranked = [(each["op"], each["gain_us"], each["floor_us"], each["fastest_there"]) for each in found["targets"]]
    assert (found["device"], ranked) == ("Toy", [("swiglu", 30, 12, "torch"), ("softmax", 20, 8, "fast")])
    assert "rms_norm" in found["unmeasured"] and set(catalog.loaded) == loaded
    assert "3.50x" in targets("softmax", "--on", "toy")
    assert cli.main(["loop", "targets", "--on", "other"]) == 2


def test_a_workload_weighs_the_targets(targets, tmp_path):
    calls = [("swiglu", 10, 2), ("softmax", 10, 3), ("softmax", 20, 5), ("geglu", 10, 9)]
    lines = [{"op": op, "dims": {"rows": n, "hidden": 100}, "dtype": "fp32", "calls": times} for op, n, times in calls]
    (file := tmp_path / "workload").write_text("\n".join(map(json.dumps, lines)))
    found = json.loads(targets("--json", "--workload", file))
    ranked = [(each["op"], each["gain_us"], each["estimated"]) for each in found["targets"]]
    assert (ranked, found["unmeasured"]) == ([("softmax", 3 * 20 + 5 * 40, 1), ("swiglu", 2 * 30, 0)], ["geglu"])
