"""A missing prerequisite skips its tests, except in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from provided import pretrained_model

ROOT = Path(__file__).parents[1]
LACKING = {f"POPCORN_TEST_{name}": "" for name in ("COMPILER", "FIREFOX", "SLURM", "MODEL")}


def python(*args, ci, **variables):
    variables = os.environ | LACKING | {"CI": ci} | variables
    return subprocess.run([sys.executable, *args], env=variables, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("ci", "code", "words"), [("", 0, "will be skipped"), ("true", 1, "CI skips nothing")])
def test_what_is_missing_is_named_at_the_start(ci, code, words):
    program = "import prerequisites; prerequisites.provide()"
    done = python("-c", program, ci=ci, PYTHONPATH=str(ROOT / "tools"), POPCORN_TEST_MODEL="here")
    said = done.stdout + done.stderr
    assert done.returncode == code and words in said and "Firefox" in said and "SmolLM2" not in said


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_test_that_needs_it_is_skipped_but_never_in_ci(ci, outcome, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("POPCORN_TEST_MODEL", "")
    with pytest.raises(BaseException, match="no model here") as stopped:
        pretrained_model()
    assert stopped.type is outcome
