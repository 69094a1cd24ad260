import base64
import gzip
import json
import random
import re
from dataclasses import replace

import pytest
import torch
import toy

from popcorn import KERNELS
from popcorn.bench.cli import main
from popcorn.bench.explorer.models import MODELS, STEPS, Part
from popcorn.bench.explorer.page import render
from popcorn.bench.explorer.survey import survey
from popcorn.declare.manifest import Caution, multiple_of
from popcorn.declare.plan import plan
from popcorn.evidence.record import Timing
from popcorn.evidence.store import Store, local_store
from popcorn.implementations import catalog


@pytest.fixture
def op():
    return toy.new_op("mine", "other")


@pytest.fixture
def view(tmp_path):
    def view():
        assert main(["view", "scale", "--out", str(tmp_path / "new" / "page.html")]) == 0
        packed = re.search('application/gzip">([^<]*)<', (tmp_path / "new" / "page.html").read_text())[1]
        return json.loads(gzip.decompress(base64.b64decode(packed)))

    return view


def results_at(data, size):
    cases = [case for case in data["ops"][0]["cases"][0] if case["size"] == size]
    return [result for case in cases for result in case["results"]]


def outdated(record):
    return replace(record, fingerprints=record.fingerprints._replace(impl="old"))


def test_every_outcome_has_its_state_and_reason(op, view):
    toy.store(
        op,
        toy.record(op, "mine", rows=2, status="crash"),
        toy.record(op, "mine", rows=3, status="oom"),
        outdated(toy.record(op, "mine", rows=4, us=1)),
        outdated(toy.record(op, "mine", rows=5, status="fail")),
        toy.record(op, "mine", rows=5),
        toy.record(op, "mine", rows=6, us=0),
    )
    data = view()
    found = [[(r["state"], r.get("reason")) for r in results_at(data, f"rows={n} hidden=64")] for n in range(2, 7)]
    assert found == [
        [("failed", "crash: the reason")],
        [("unmeasured", "out of memory: the reason")],
        [("stale", "the implementation changed")],
        [("pass", None)],
        [("pass", None)],
    ]
    assert data["devices"][0]["rates"] is None


def test_a_planned_case_without_a_record_is_unmeasured_or_outside_the_limits(op, view):
    op.register("aligned", limits=[multiple_of("hidden", 8)])(toy.scale)
    found = {(r["impl"], r["state"], r["reason"]) for r in results_at(view(), "rows=39 hidden=17")}
    assert {each for each in found if each[0] != "inductor"} == {
        ("mine", "unmeasured", "no record"),
        ("other", "unmeasured", "no record"),
        ("aligned", "unsupported", "needs hidden % 8 == 0"),
    }


def test_a_timing_that_dispatch_would_not_admit_says_why(op, view):
    toy.store_times(op, torch=8, mine=4, other=2)
    toy.store(op, toy.record(op, "other", rows=99, status="fail", grad=True, breach=True))
    data = view()
    objections = {r["impl"]: r["objection"] for r in results_at(data, "rows=8 hidden=64")}
    assert objections == {"torch": "", "mine": "", "other": "breaks the op's contract: the reason"}
    assert data["devices"][0]["rates"]["bytes_per_us"] == 4 * (2 * 8 * 64 + 64) / 2


def test_a_timing_under_a_caution_wins_nothing(op, view):
    op.register("risky", limits=[Caution("is wrong past 8 rows", lambda case: case.dims["..."] <= 8)])(toy.scale)
    for rows in (8, 9):
        toy.store_times(op, rows=rows, torch=8, risky=2)
    data = view()
    found = [r for rows in (8, 9) for r in results_at(data, f"rows={rows} hidden=64") if r["impl"] == "risky"]
    assert [result["objection"] for result in found] == ["", "is wrong past 8 rows"]


def test_local_records_come_before_shipped_ones(op, tmp_path):
    Store(tmp_path / "shipped").append([toy.record(op, "mine", us=1)])
    toy.store_times(op, mine=2)
    data = survey(["scale"], [local_store(), Store(tmp_path / "shipped", origin="shipped")])
    found = [(r["source"].split(",")[0], r["wall"]) for r in results_at(data, "rows=8 hidden=64")]
    assert found == [("local", 2), ("shipped", 1)]


def test_records_of_an_op_that_is_not_imported_and_damaged_files_are_reported(op, view, capsys):
    toy.store_times(op, mine=4)
    del catalog.loaded["scale"]
    (local_store().records_folder("scale") / "torn.parquet").write_bytes(b"PAR1")
    data = view()
    assert "--import" in data["ops"][0]["note"] and results_at(data, "rows=8 hidden=64")[0]["wall"] == 4
    assert "torn.parquet is damaged" in data["warnings"][0] and "torn.parquet" in capsys.readouterr().err


def test_every_part_of_a_model_is_a_case_that_fill_times():
    for part in (part for _, parts in MODELS.values() for part in parts):
        spec = KERNELS[part.op].spec
        timed = [item.case for item in plan(spec, "cuda") if item.timed]
        assert any(case in timed for step in STEPS if part.is_in(step) for case in part.cases(spec, step)), part


def test_a_models_op_runs_what_dispatch_chooses_which_need_not_be_the_fastest(monkeypatch):
    op = toy.new_op("hungry", "lean", "wrong")
    timings = {"torch": (90, 100), "hungry": (50, 900), "lean": (51, 100), "wrong": (1, 1)}
    timed = [(impl, Timing(5.0, 0, us, 0, peak, 0)) for impl, (us, peak) in timings.items()]
    toy.store(op, *(toy.record(op, impl, 32, us=timing, dtype="bfloat16") for impl, timing in timed))
    toy.store(op, toy.record(op, "wrong", 99, status="fail", breach=True))
    monkeypatch.setitem(MODELS, "Toy", ("its sizes", [Part("gain", "scale", {"hidden": 64})]))
    data = survey(["scale"], [local_store()])
    (model,) = data["models"]
    rows = {step: row for step, (row,) in zip(data["steps"], model["rows"][0], strict=True) if "case" in row}
    assert list(rows) == ["decoding, 16 sequences"]
    (row,) = rows.values()
    assert data["ops"][0]["cases"][0][row["case"]]["size"] == "rows=32 hidden=64"
    assert row["runs"] == "lean" == op.explain(*toy.inputs(32, dtype=torch.bfloat16)).backend


def test_fifty_thousand_timed_records_would_fit_in_ten_megabytes(op):
    draw = random.Random(0).uniform
    timings = (Timing(draw(1, 9999), 0, draw(1, 9999), 0, *(int(draw(1, 1e9)),) * 2) for _ in range(1000))
    toy.store(op, *(toy.record(op, "mine", n % 20 + 1, n // 20 + 1, timing) for n, timing in enumerate(timings)))
    empty, full = (len(render(survey(["scale"], stores))) for stores in ([], [local_store()]))
    assert empty < full < empty + (10e6 - empty) / 50


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["softmx", "--out", "page.html"], 2, "did you mean softmax?"),
        (["softmax", "--out", "."], 2, "expected a file"),
        (["softmax", "--out", "file/page.html"], 3, "cannot write file/page.html"),
    ],
)
def test_bad_arguments_name_their_cause(words, code, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("kept")
    assert main(["view", *words]) == code and message in capsys.readouterr().err
    assert (tmp_path / "file").read_text() == "kept" and not (tmp_path / "page.html").exists()
