"""The whole-model benchmark, as far as a CPU can run it."""

import copy
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")

import curves
import float8_curves
import model_jobs
import model_report
import model_variants
from model_training import by_work
from model_workloads import IGNORED, WORKLOADS, batches, build, real_tokens

CPU = torch.device("cpu")
FOLDER = Path(model_jobs.__file__).parent


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("benchmark") / "run.json"
    options = ["--tiny", "--workloads", "trainer", "sft", "moe", "--steps", "2", "--passes", "2", "--rounds", "1"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(FOLDER), os.environ.get("PYTHONPATH", "")])}
    subprocess.run([sys.executable, FOLDER / "whole_model.py", *options, "--out", out], env=variables, check=True)
    return json.loads(out.read_text())


@pytest.mark.parametrize("workload", ["trainer", "sft", "moe"])
def test_popcorn_trains_as_stock_does(run, workload):
    results = run["workloads"][workload]["results"]
    assert list(model_report.counted(results)) == ["stock", "popcorn"]
    (stock,), (patched,) = results["stock"], results["popcorn"]
    assert len(patched["losses"]) == 1 + 2 + 4
    assert stock["built_logits"] and not patched["built_logits"]
    mlp = "experts" if workload == "moe" else "swiglu"
    assert {"rms_norm", "rope", mlp, "linear_cross_entropy"} <= patched["choices"].keys()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_the_curves_on_real_text_agree(tmp_path, monkeypatch):
    out = tmp_path / "curves.json"
    monkeypatch.setattr(sys, "argv", ["curves.py", "--tiny", "--steps", "30", "--rows", "8", "--out", str(out)])
    curves.main()
    losses = json.loads(out.read_text())["losses"]
    assert losses["patched"] == pytest.approx(losses["unpatched"], abs=0.002)
    assert losses["unpatched"][0] - losses["unpatched"][-1] > 0.05


def test_padding_is_not_counted(run):
    one_pass = batches(WORKLOADS["sft"].tiny())[1:3]
    # No real token is 0.
    real = sum(int(batch["input_ids"].count_nonzero()) for batch in one_pass)
    assert real < 0.6 * sum(batch["input_ids"].numel() for batch in one_pass)
    for (result,) in run["workloads"]["sft"]["results"].values():
        assert (result["first_pass"]["tokens"], result["later"]["tokens"]) == (real, 2 * real)


def test_text_has_the_same_lengths_in_each_pass_and_no_batch_twice():
    workload = replace(WORKLOADS["sft"].tiny(), steps=2, passes=2, text=True)
    made = [batch["input_ids"] for batch in batches(workload)]
    later = [made[at] for at in workload.later_batches()]
    assert [ids.shape for ids in later] == 2 * [ids.shape for ids in made[1:3]]
    assert len({str(ids.tolist()) for ids in made[:3] + later}) == 7
    assert replace(workload, text=False).later_batches() == [1, 2, 1, 2]


def test_the_ratio_is_against_the_strongest_baseline_whose_loss_agrees(run, tmp_path):
    run = copy.deepcopy(run)
    results = run["workloads"]["sft"]["results"]
    (stock,) = results["stock"]

    def variant(seconds, losses=stock["losses"]):
        return [stock | {"later": stock["later"] | {"seconds": seconds}, "losses": losses}]

    results |= {"stock": variant(8), "liger": variant(6), "by-hand": variant(5), "popcorn": variant(4)}
    assert "| 1.25× by hand |" in model_report.tables(run)
    learns_a_tenth_less = [loss + (stock["losses"][0] - loss) / 10 for loss in stock["losses"]]
    results["by-hand"] = variant(5, learns_a_tenth_less)
    assert "| 1.50× Liger |" in model_report.tables(run)
    results["popcorn"] = variant(4, [*stock["losses"][:-1], float("nan")])
    assert model_report.against_strongest(results, "later") == ""
    run["workloads"]["moe"]["results"]["popcorn"] = [{"status": "crash"}]
    model_report.chart(run, tmp_path / "chart.svg")
    assert all(text in (tmp_path / "chart.svg").read_text() for text in ("1.33×", "loss differs", "Popcorn: crash"))
    assert model_report.counted({name: variant(1, [6.0] * 7) for name in results}) == {}


def test_float8_has_a_table_of_its_own_with_its_targets(run):
    run = copy.deepcopy(run)
    results = run["workloads"]["sft"]["results"]
    (stock,) = results["stock"]
    for name, seconds, peak in [("liger", 7, 26), ("popcorn", 6, 25), ("torchao", 5.4, 19), ("popcorn-float8", 5, 20)]:
        results[name] = [stock | {"later": stock["later"] | {"seconds": seconds}, "peak_gib": peak}]
    results["stock"] = results["liger"]
    assert "| 1.17× " in model_report.tables(run) and "| 1.40× | 1.08× ✗, in more memory ✗ |" in model_report.tables(
        run
    )
    results["popcorn-float8"][0]["losses"] = [1.02 * loss for loss in stock["losses"]]
    assert model_report.loss_check(results, "popcorn-float8")[0] == "loss differs"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
def test_the_curves_in_float8_follow_their_seed(tmp_path, monkeypatch):
    out, chart = tmp_path / "curves.json", tmp_path / "curves.svg"
    for options in (["--tiny", "--steps", "20", "--rows", "2", "--length", "64"], ["--chart", str(chart)]):
        monkeypatch.setattr(sys, "argv", ["float8_curves.py", *options, "--out", str(out)])
        float8_curves.main()
    run = json.loads(out.read_text())
    first, second, float8 = run["losses"].values()
    assert float8 != first != second and float8 == pytest.approx(first, rel=0.002) and first[0] - first[-1] > 0.2
    assert "float8_mlp" in run["choices"] and "float8, seed 0" in chart.read_text()


def _flash_attention(query, key, value, bounds, *_, scale, window_size_left=-1, **others):
    """What torch documents for its GPU kernel, in a causal call."""
    at = torch.arange(len(query))
    sequence, back = torch.bucketize(at, bounds, right=True), at[:, None] - at
    mask = (sequence[:, None] == sequence) & (back >= 0) & ((back <= window_size_left) | (window_size_left < 0))
    heads = (each.transpose(0, 1) for each in (query, key, value))
    output = F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True).transpose(0, 1)
    return output, *(torch.empty(0) for _ in range(4))


@pytest.mark.parametrize("name", ["sft", "packed", "window"])
def test_flattening_keeps_the_loss(name):
    workload = WORKLOADS[name].tiny()
    batch = batches(workload)[0]
    flat = model_variants.flattened(batch)
    assert flat["input_ids"].shape == (1, real_tokens(batch))
    assert (flat["labels"][:, 1:] != IGNORED).sum() == (batch["labels"][:, 1:] != IGNORED).sum()
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_attention, "CPU")
    with torch.no_grad():
        found = model_variants.varlen_model(workload, CPU).float()(**flat).loss
        expected = build(workload, CPU).float()(**batch).loss
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize(
    ("name", "published"), [("dense", 1_235_814_400), ("lora", 8_030_261_248 + 41_943_040), ("window", 999_885_952)]
)
def test_shapes_have_their_models_parameters(name, published):
    assert sum(each.numel() for each in build(WORKLOADS[name], torch.device("meta")).parameters()) == published


def _out_of_memory(connection):
    raise torch.OutOfMemoryError


def _dies_after_its_timings(connection):
    connection.send({"status": "ok"})
    os._exit(3)


@pytest.mark.parametrize(
    ("work", "timeout", "status", "error"),
    [
        (_out_of_memory, 60, "out of memory", "OutOfMemoryError"),
        (lambda connection: 1 / 0, 60, "crash", "ZeroDivisionError"),
        (lambda connection: os._exit(3), 60, "crash", "code 3"),
        (lambda connection: time.sleep(60), 0.1, "timeout", "0.1 s"),
        (_dies_after_its_timings, 60, "ok", "code 3"),
    ],
)
def test_a_failure_is_a_result(work, timeout, status, error):
    child = model_jobs.Child("fork", work)
    child.wait(timeout)
    assert child.result["status"] == status and error in child.result["error"]
    assert not child.process.is_alive()


def test_stored_kernels_fall_into_the_documented_kinds_of_work():
    kernel_ms = json.loads((FOLDER / "results/llama/liger.json").read_text())["kernel_ms"]
    assert [round(ms) for ms in by_work(kernel_ms).values()] == [45, 169, 6, 27]


@pytest.mark.slow
def test_the_decoding_benchmark_times_each_variant(tmp_path):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(FOLDER), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, FOLDER / "decoding.py", "--tiny", "--batches", "2", "--out", tmp_path / "run.json"]
    subprocess.run(command, env=variables, check=True)
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert results.pop("graphs, restarted x2")["first_call_s"] > 0
    assert len(results) == 4 and all(each["tokens_per_s"] > 0 for each in results.values())
    assert 0 < results["graphs x2"]["share_of_budget"] <= 1 and "CUDA" in str(results["graphs x2"]["not_captured"])
