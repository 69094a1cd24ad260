"""Installs the project outside the checkout, in the ways that users do, and uses it. `nox -s build` runs this."""

import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CALL = """
import popcorn, torch
from popcorn.kernels import rms_norm
assert "site-packages" in popcorn.__file__
x, w = torch.randn(39, 328), torch.randn(328)
assert rms_norm.explain(x, w).candidates[0].timed_by
torch.testing.assert_close(rms_norm(x, w), rms_norm.reference(x, w))
"""


def run(*command, cwd, codes=(0,), **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode in codes, result.stdout + result.stderr
    return result.stdout


def wheel_names(folder, **variables):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT, cwd=ROOT, **variables)
    return zipfile.ZipFile(next(folder.glob("*.whl"))).namelist()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_fill_and_a_dispatched_call_work_once_installed(source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    # The dependencies are borrowed, since torch takes a minute to install.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel" and not any(ROOT.glob("dist/*.whl")):
        wheel_names(ROOT / "dist")
    target = next(ROOT.glob("dist/*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run("env/bin/python", "-m", "pip", "install", "-q", target, cwd=tmp_path)
    assert "2 records written" in run(
        "env/bin/popcorn", "fill", "rms_norm", "--limit", "1", "--backend", "inductor", cwd=tmp_path
    )
    run("env/bin/python", "-c", CALL, cwd=tmp_path)
    assert "matches its" in run("env/bin/popcorn", "merge", "--check", cwd=tmp_path, codes=(0, 4))


def test_a_build_can_leave_the_evidence_out(tmp_path):
    names = wheel_names(tmp_path, POPCORN_SKIP_REPORTS="1")
    assert "popcorn/backends/liger/norm.py" in names and not any(name.startswith("popcorn/reports") for name in names)


def test_a_packed_archive_measures_with_no_install(tmp_path):
    run(
        sys.executable,
        ROOT / "tools" / "pack.py",
        "inductor",
        "--out",
        "packed.tar.xz",
        cwd=tmp_path,
        PYTHONSAFEPATH="",
    )
    run("tar", "-xf", "packed.tar.xz", cwd=tmp_path)
    fill = ("fill", "softmax", "--backend", "torch", "--limit", "1", "--out", "results")
    assert "1 records written" in run(sys.executable, "popcorn-inductor/run.py", *fill, cwd=tmp_path)
    assert list(tmp_path.glob("results/records/softmax/*.parquet"))
