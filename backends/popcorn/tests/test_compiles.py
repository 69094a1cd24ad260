import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def compiled_for(calls, capability, cache):
    """The script fails if a kernel needs more shared memory than the GPU has."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), calls, *capability.split()]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    declared, compiled = json.loads(result.stdout)
    return set(declared), compiled


@pytest.mark.parametrize("capability", ["90", *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("80", "100"))])
def test_every_kernel_compiles(capability, tmp_path):
    declared, compiled = compiled_for("usual", capability, tmp_path)
    assert {each["kernel"] for each in compiled} == declared
    assert {each["kernel"] for each in compiled if not each["vectorised"]} <= {"loss_kernels.reduce"}


def test_every_kernel_at_its_widest_fits_every_gpus_shared_memory(tmp_path):
    declared, compiled = compiled_for("worst", "80 86 89 90 100 120", tmp_path)
    assert len({(each["kernel"], each["arch"]) for each in compiled}) == 6 * len(declared)


def test_no_later_length_compiles_a_training_steps_kernel_again(tmp_path):
    _, compiled = compiled_for("lengths", "90", tmp_path)
    assert len(compiled) > 10 and {each["tokens"] for each in compiled} == {48}


def test_attention_fits_both_sizes_of_shared_memory_and_never_compiles_again(tmp_path):
    _, compiled = compiled_for("attention", "86 90", tmp_path)
    assert len({(each["kernel"], each["arch"]) for each in compiled}) == 6
    assert {each["tokens"] for each in compiled} == {48}
