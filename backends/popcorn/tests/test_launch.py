"""`nox -s tritons` runs these under each release whose launcher we call directly."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from provided import provided


def launches(folder, *version):
    provided("compiler", default="on the PATH")
    command = [sys.executable, Path(__file__).with_name("recorded_launches.py"), folder, *version]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = [json.loads(line) for line in result.stdout.splitlines()]
    assert found[0]["own"][1:6] == [0x5157, 7, 1, 1, 128] and found[0]["own"][10:12] == [100, 64]
    for each in found:
        assert each["first"] == each["again"] == each["own"], each["call"]
    return {each["lean"] for each in found}


def test_a_kept_launch_gives_the_driver_what_tritons_own_does(tmp_path):
    assert launches(tmp_path) == {True}


@pytest.mark.slow
def test_an_unknown_release_is_launched_by_triton_every_time(tmp_path):
    assert launches(tmp_path, "9.0.0") == {False}
