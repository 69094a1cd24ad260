import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import toy

import popcorn
from popcorn.bench.cli import main
from popcorn.evidence.store import Store, local_store

MODULE = """
import ctypes, os, time, torch
from jaxtyping import Float
from torch import Tensor
import popcorn

@popcorn.register_kernel()
def double(x: Float[Tensor, "... hidden"]):
    time.sleep(0.001)
    return x * 2

double.register("good")(lambda x: x + x)
double.register("wrong")(lambda x: x * 3)
double.register("segfaults")(lambda x: ctypes.string_at(0))
double.register("hangs")(lambda x: time.sleep(999))
double.register("hungry")(lambda x: x.new_empty(2**46))

@double.register("stalls")
def stalls(x):
    if x.requires_grad and torch.is_grad_enabled() and "STALL" in os.environ:
        open(os.environ["STALL"], "w").write(str(os.getpid()))
        time.sleep(999)
    return x + x
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)

    def start(*args, **variables):
        command = [sys.executable, "-m", "popcorn.bench", *map(str, args), "--import", "mine"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, **pipes)

    return start


def finish(process, code=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == code, output
    return output


def statuses(store=None):
    return sorted((r.impl, r.status) for r in (store or local_store()).records("double"))


def test_fill_is_used_by_dispatch_and_adds_nothing_the_second_time(start):
    fill = ("fill", "double", "--backend", "good", "--limit", "2")
    finish(start(*fill))
    assert statuses() == [("good", "pass")] * 2 + [("torch", "pass")] * 2
    assert "Nothing to measure" in finish(start(*fill))
    assert "runs good" in finish(start("explain", "double", "rows=39", "hidden=328"))
    assert "good" in finish(start("winners", "double")).splitlines()[4].split()[-1]
    finish(start(*fill, "--force"))
    rows = [json.loads(line) for line in finish(start("export", "double")).splitlines()]
    assert len(rows) == 8 and {(row["op"], row["device"], row["status"]) for row in rows} == {("double", "cpu", "pass")}


def test_stale_measures_exactly_what_an_edit_reached_and_a_failure_outlives_pruning(start, tmp_path):
    def edit(old, new):
        (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace(old, new))
        shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)

    # A case that is not in the op's plan.
    (tmp_path / "work.jsonl").write_text('{"op": "double", "dims": {"rows": 5, "hidden": 24}, "dtype": "fp32"}')
    finish(start("fill", "--workload", "work.jsonl", "--backend", "good,wrong,stalls"), code=1)
    before, root = local_store().records("double"), local_store().root
    edit("(lambda x: x + x)", "(lambda x: 2 * x)")
    edit("x * 3", "x * 2.0")
    assert "2 are stale" in finish(start("merge", "--check", root), code=4)
    finish(start("merge", root, "--out", tmp_path / "pruned", "--prune"))
    assert statuses(Store(tmp_path / "pruned")) == [("stalls", "pass"), ("torch", "pass"), ("wrong", "fail")]

    finish(start("fill", "double", "--stale"))
    new = [record for record in local_store().records("double") if record not in before]
    found = sorted((r.impl, r.status, r.thorough, r.timing is not None) for r in new)
    assert found == [("good", "pass", True, True), ("wrong", "pass", True, False)]
    assert all(record.case == before[0].case for record in new)
    assert "0 are stale" in finish(start("merge", "--check", root))


def test_each_kind_of_fault_is_one_record_and_the_rest_go_on(start):
    backends = "segfaults,hangs,hungry,wrong,good"
    output = finish(start("fill", "double", "--backend", backends, "--limit", 1, "--timeout", 10), code=1)
    expected = {
        "good": "pass",
        "hangs": "timeout",
        "hungry": "oom",
        "segfaults": "crash",
        "torch": "pass",
        "wrong": "fail",
    }
    assert statuses() == sorted(expected.items())
    assert "Segmentation fault" in output


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow)]
)
def test_a_stopped_fill_keeps_its_records_leaves_no_worker_and_resumes(start, tmp_path, number, code):
    fill, marker = ("fill", "double", "--backend", "stalls", "--limit", 2), tmp_path / "stalled"
    process = start(*fill, STALL=str(marker))
    while not (marker.exists() and marker.read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(number)
    finish(process, code)
    assert ("stalls", "pass") in statuses()
    state = subprocess.run(
        ["sh", "-c", f"sleep 1; cat /proc/{marker.read_text()}/stat"], capture_output=True, text=True
    )
    assert not state.stdout or ") Z" in state.stdout
    finish(start(*fill))
    assert sum(entry.timing is not None for entry in local_store().entries("double")) == 4


def test_a_budget_stops_a_fill_in_mid_case(start):
    output = finish(start("fill", "double", "--backend", "hangs", "--limit", 1, "--budget", 6))
    assert "cases are left" in output and ("hangs", "timeout") not in statuses()


@pytest.mark.slow
def test_eight_fills_at_once_lose_nothing(start):
    for process in [start("fill", "double", "--backend", "good", "--limit", 1, "--force") for _ in range(8)]:
        finish(process)
    assert statuses() == [("good", "pass")] * 8 + [("torch", "pass")] * 8


def test_merge_is_order_free_keeps_failures_and_checks_itself(tmp_path, monkeypatch, capsys):
    from popcorn.kernels import softmax

    for name, function in {"right": lambda x: x.softmax(-1), "wrong": lambda x: x.exp()}.items():
        monkeypatch.setenv("POPCORN_CACHE_DIR", str(tmp_path / name))
        softmax.register(name)(function)
        softmax.benchmark(torch.randn(4, 8), backend=name)
    right, wrong, one, other = (str(tmp_path / name) for name in ("right", "wrong", "one", "other"))
    for args in [(right, wrong, "--out", one), (wrong, "--out", other), (right, other, "--out", other, wrong)]:
        assert main(["merge", *args]) == 0
    files = [{p.name: p.read_bytes() for p in (tmp_path / n).rglob("*.*")} for n in ("one", "other")]
    assert files[0] == files[1] and len(files[0]) == 2
    assert sorted(r.status for r in Store(tmp_path / "one").records("softmax")) == ["fail", "pass", "pass", "pass"]
    assert main(["merge", "--check", one]) == 0

    softmax.register("right")(lambda x: x.log_softmax(-1).exp())
    assert main(["merge", "--check", one]) == 4 and "the implementation changed" in capsys.readouterr().out
    assert main(["merge", one, "--out", one, "--prune"]) == 0 and main(["merge", "--check", one]) == 0
    (tmp_path / "one" / "cache" / "softmax.jsonl").write_bytes(files[0]["softmax.jsonl"])
    assert main(["merge", "--check", one]) == 1
    next((tmp_path / "wrong").rglob("*.parquet")).write_text("cut")
    assert main(["merge", wrong, "--out", other]) == 1 and "nothing was merged" in capsys.readouterr().err


def test_merge_flags_environments_that_time_the_reference_differently():
    from dataclasses import replace

    from popcorn.bench.merge import disagreements

    (here,) = popcorn.KERNELS["softmax"].benchmark(torch.randn(4, 8), backend="torch")
    slow = here.timing._replace(host_us=2 * here.timing.host_us)
    there = replace(here, environment=here.environment._replace(torch="2.5.0"))
    assert not list(disagreements([here, there])) and list(disagreements([here, replace(there, timing=slow)]))


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        (["fill", "rmsnorm"], 2, "did you mean rms_norm?"),
        (["fill", "--backend", "[bold]nope"], 2, "unknown backend '[bold]nope'"),
        (["fill", "--stale", "--force"], 2, "--stale chooses its own cases"),
        (["fill", "--import", "no_such_module"], 2, "No module named"),
        (["fill", "--device", "cuda:99"], 3, "CUDA GPU"),
        (["fill", "softmax", "--out", os.devnull], 3, "cannot write"),
        (["merge", "no/such/folder"], 2, "is not a folder"),
        (["explain", "rope", "head_dim=7"], 2, "an even head_dim"),
        (["explain", "rope", "seq=-1"], 2, "positive whole number"),
        (["explain", "rms_norm", "--dtype", "int3"], 2, "unknown dtype"),
    ],
)
def test_mistakes_get_a_message_and_an_exit_code(args, code, message, capsys):
    assert main([*args, *(["--backend", "torch"] if "--out" in args else [])]) == code
    assert message in capsys.readouterr().err


def test_the_reading_commands(capsys):
    assert [main(command.split()) for command in ("info --full", "list --full", "winners", "export")] == [0] * 4
    output = capsys.readouterr().out
    assert "No evidence for this device" in output and "x / sqrt(mean(x^2) + eps)" in output
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"popcorn {popcorn.__version__}\n"


def test_the_package_runs_and_its_help_has_every_command_once_with_users_first(capsys):
    shown = subprocess.run([sys.executable, "-m", "popcorn", "--help"], capture_output=True, text=True, check=True)
    listed = re.findall(r"^  ([a-z]+)  ", shown.stdout, re.MULTILINE)
    assert listed[:3] == ["info", "list", "explain"] and listed.index("view") < listed.index("merge")
    with pytest.raises(SystemExit):
        main(["nope"])
    assert sorted(listed) == sorted(re.findall(r"\w+", capsys.readouterr().err.partition("choose from")[2]))


def test_list_is_a_line_an_op_and_describes_those_that_are_named(capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == list(popcorn.KERNELS) and max(map(len, lines)) <= 120
    assert main(["list", "rms_norm"]) == 0
    spec, output = popcorn.KERNELS["rms_norm"].spec, capsys.readouterr().out
    assert output.startswith(spec.describe()) and spec.formula in output and "implementations: torch" in output


def test_info_fits_a_screen_and_says_what_will_run(capsys):
    assert main(["info", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 24 and "No evidence for this device" in output
    assert re.search(rf"torch .* runs {len(popcorn.KERNELS)} of {len(popcorn.KERNELS)}", output)

    op = toy.new_op("slow", "quick")
    times = {"torch": 9, "slow": 5, "quick": 2}
    toy.store(op, *(toy.record(op, impl, 4096, us=us, grad=True) for impl, us in times.items()))
    (local_store().records_folder("scale") / "torn.parquet").write_bytes(b"PAR1")
    assert main(["info", "--device", "cpu"]) == 0
    output, warnings = capsys.readouterr()
    assert re.search(r"quick .* runs 1 of \d+: scale\n", output) and "No evidence" not in output
    assert "torn.parquet is damaged" in warnings


@pytest.mark.parametrize(
    "line",
    [
        *("{}", "fill {}", "fill --backend {}", "fill --limit {}", "fill --device {}", "fill --shard {}", "fill --{}"),
        *("fill --import {}", "fill --workload {}", "merge {}", "export {}", "loop status {}", "pull --{}"),
        *("explain softmax {}", "explain softmax rows={}", "explain softmax --dtype {}", "explain attn causal={}"),
    ],
)
@pytest.mark.parametrize("long", ["z" * 100_000, "z z\n" * 25_000, "-" * 100_000 + "1"], ids=["word", "lines", "signs"])
def test_a_long_argument_is_refused_and_never_echoed(line, long, capsys):
    try:
        code = main([word.format(long) for word in line.split()])
    except SystemExit as stop:
        code = stop.code
    out, err = capsys.readouterr()
    assert code in (2, 3) and "error" in err and len(out + err) < 6000
