import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import one_node
import pytest
from provided import provided

from popcorn.bench.cli import main
from popcorn.declare.plan import CHECK_SHAPES
from popcorn.evidence.store import Store, local_store

MODULE = """
import os, pathlib, time
from jaxtyping import Float
from torch import Tensor
import popcorn

@popcorn.register_kernel()
def left(x: Float[Tensor, "... hidden"]):
    return x * 2

@popcorn.register_kernel()
def right(x: Float[Tensor, "... hidden"]):
    return x * 2

left.register("mine")(lambda x: x + x)

@right.register("mine")
def stalls(x):
    if x.requires_grad and os.path.exists("stall"):
        pathlib.Path("stalled").write_text("{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**os.environ))
        time.sleep(999)
    return x + x
"""


@pytest.fixture(scope="module")
def daemons():
    provided("slurm", default=shutil.which("slurmctld", path=one_node.PATH))
    with one_node.running() as variables:
        yield variables


@pytest.fixture
def slurm(daemons, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH", "SCANCEL"))]:
        monkeypatch.delenv(name)
    for name, value in daemons.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def submit(capsys, tmp_path, monkeypatch):
    # The jobs start in another folder, so relative entries would no longer lead to the package.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def submit(*args, code=0):
        returned, (out, err) = main(["submit", *map(str, args)]), capsys.readouterr()
        assert returned == code, err + out
        return err + out

    return submit


def jobs_of(folder):
    return json.loads((folder / "submission.json").read_text())["jobs"]


def measured(store):
    records = [record for op in store.ops() for record in store.records(op)]
    assert {record.status for record in records} == {"pass"}
    return {(record.op, record.impl, bool(record.case.grad)) for record in records if record.timing}


def test_an_array_is_merged_and_a_lost_shard_is_resubmitted_alone(slurm, submit, tmp_path, monkeypatch):
    run, stalled = tmp_path / "my run; $HOME", tmp_path / "stalled"
    (tmp_path / "sides.py").write_text(MODULE)
    (tmp_path / "stall").touch()
    plan = ["left", "right", "--import", "sides", "--backend", "mine", "--limit", 2]
    submit(*plan, "--shards", 2, "--dir", run, "--time", 30, "--slurm", "comment=two words", "--no-wait")
    first = jobs_of(run)
    assert one_node.wait_for(lambda: stalled.exists() and stalled.read_text(), "the stall") == first["2"]
    asked = subprocess.check_output(["squeue", "--noheader", "--format=%l %k", f"--jobs={first['2']}"], text=True)
    assert asked.strip() == "30:00 two words"
    assert "holds an earlier run" in submit(*plan, "--shards", 2, "--dir", run, code=2)
    assert "is not lost" in submit("--resume", run, "--shard", "2/2", "--no-wait") and jobs_of(run) == first

    subprocess.run(["scancel", first["2"]], check=True)
    monkeypatch.setenv("SQUEUE_STATES", "pending")
    output = submit("--resume", run, "--shard", "1/2", code=3)
    assert f"shard 2/2 was lost (job {first['2']}, CANCELLED)" in output and "--shard 2/2`" in output
    everything = {(op, impl, grad) for op in ("left", "right") for impl in ("torch", "mine") for grad in (False, True)}
    assert measured(local_store()) == {case for case in everything if case[0] == "left"}
    assert local_store().records("right")

    with monkeypatch.context() as patch:
        patch.setitem(CHECK_SHAPES, "aligned", (3, 8))
        assert "cases have changed" in submit("--resume", run, code=2)
    (tmp_path / "stall").unlink()
    monkeypatch.chdir(run)
    output = submit("--resume", ".", "--shard", "2/2", "--out", "merged")
    assert "Submitted 1 of 2" in output and "2 of 2 shards finished" in output
    assert jobs_of(run)["1"] == first["1"] and jobs_of(run)["2"] != first["2"]
    assert measured(Store(run / "merged")) == everything and main(["merge", "--check", "merged"]) == 0


def test_a_shard_that_cannot_run_is_reported_with_its_last_words(slurm, submit, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "cases.jsonl").write_text('{"op": "softmax", "dims": {"rows": 2, "hidden": 8}, "dtype": "fp32"}')
    plan = ["--workload", "cases.jsonl", "--shards", 1]
    assert "Slurm refused the jobs" in submit(*plan, "--partition", "nowhere", code=3)
    assert "Slurm refused the jobs" in submit(*plan, "--gpus", 1, "--cpus", 1, code=3)
    output = submit(*plan, "--device", "cuda", "--cpus", 1, "--slurm", "gres=none", code=3)
    assert "shard 1/1 was lost" in output and "FAILED" in output and "no CUDA GPU" in output


@pytest.mark.parametrize(
    ("first", "variables", "later", "expected"),
    [
        ("--gpus 2", {}, "", "cpus-per-task=16 gpus-per-node=2"),
        ("--slurm cpus-per-gpu=4", {}, "", "cpus-per-gpu=4 gpus-per-node=1"),
        ("--slurm gpus-per-task=1", {}, "", "cpus-per-task=8 gpus-per-task=1 ntasks=1"),
        ("--slurm gres=scratch:9", {}, "", "cpus-per-task=8 gpus-per-node=1 gres=scratch:9"),
        ("", {"SBATCH_CPUS_PER_GPU": "4", "SBATCH_GPUS_PER_TASK": "1"}, "", "ntasks=1"),
        ("", {}, "--slurm cpus-per-gpu=4 --slurm gpus-per-task=1", "cpus-per-gpu=4 gpus-per-task=1 ntasks=1"),
        ("--cpus 2 --slurm gres=gpu:1,scratch:9", {}, "--gpus 2", "cpus-per-task=2 gpus-per-node=2 gres=scratch:9"),
        ("--device cpu --slurm mem=1G", {}, "--slurm mem-per-cpu=2G", "mem-per-cpu=2G"),
    ],
)
def test_no_option_that_sbatch_gets_excludes_another(submit, tmp_path, first, variables, later, expected):
    """The real Slurm here has no GPUs, so these programs stand in for it."""
    for name in ("sbatch", "srun", "squeue", "sinfo"):
        lines = f'cp "$1" {tmp_path}/script; echo Submitted batch job 7' if name == "sbatch" else ""
        (tmp_path / name).write_text(f"#!/bin/sh\n{lines}\n")
        (tmp_path / name).chmod(0o755)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SBATCH")}
    with mock.patch.dict(os.environ, inherited | variables | {"PATH": f"{tmp_path}:/bin"}, clear=True):
        submit("softmax", "--shards", 2, "--limit", 2, "--dir", "run", "--device", "cuda", "--no-wait", *first.split())
        if later:
            submit("--resume", "run", "--no-wait", *later.split())
    asked = re.findall(r"#SBATCH --((?:cpus|gpus|gres|mem|ntasks).*)", (tmp_path / "script").read_text())
    assert " ".join(asked).replace("'", "") == expected


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ([], 2, "needs --shards N"),
        (["--shards", 2, "--shard", "1/2"], 2, "a new run takes --shards N"),
        (["rmsnorm", "--shards", 2], 2, "did you mean rms_norm?"),
        (["softmax", "--shards", 2, "--dir", "100%jobs"], 2, "Slurm cannot log into"),
        (["softmax", "--shards", 2, "--slurm", "array=0-9"], 2, "submit sets this itself"),
        (["softmax", "--shards", 2, "--cpus", 4, "--slurm", "cpus_per_gpu=4"], 2, "(--cpus) and cpus-per-gpu exclude"),
        (["softmax", "--shards", 2, "--gpus", 1, "--slurm", "gpus-per-task=1"], 2, "exclude each other"),
        (["softmax", "--shards", 2, "--slurm", "mem=1G", "--slurm", "mem-per-gpu=1G"], 2, "exclude each other"),
        (["softmax", "--shards", 2, "--slurm", "gpus-per-socket=1"], 2, "needs --slurm sockets-per-node"),
        (["softmax", "--shards", 2], 3, "submit needs Slurm"),
        (["--resume", "nowhere"], 2, "is not a folder that `submit` made"),
        (["--resume", "cut"], 2, "is damaged"),
        (["--resume", "cut", "--limit", 1], 2, "--limit cannot go with --resume"),
    ],
)
def test_mistakes_are_caught_before_anything_is_submitted(submit, tmp_path, monkeypatch, args, code, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "submission.json").write_text('{"format": 1, "tot')
    assert message in submit(*args, code=code)
