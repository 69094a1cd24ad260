"""Only the GPU's name is stood in for: the locks are real."""

import signal
import subprocess
import sys
import types

import pytest
import torch

from popcorn.checks.device_lock import DeviceLock

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(uuid=device.index))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def test_checks_share_a_gpu_and_a_timing_has_it_alone():
    one, other, timer = (DeviceLock(GPU) for _ in range(3))
    assert one.try_checking() and other.try_checking() and one.try_checking()
    assert not timer.try_timing()
    assert not one.try_checking() and not DeviceLock(GPU).try_checking()
    other.release()
    assert not timer.try_timing()
    one.release()
    assert timer.try_timing() and timer.try_timing()
    assert not one.try_timing() and not one.try_checking() and DeviceLock(torch.device("cuda", 1)).try_timing()
    assert timer.try_checking() and one.try_checking() and not one.try_timing()
    timer.close()
    assert one.try_timing()


def test_on_a_cpu_only_timings_take_turns_and_a_killed_holder_frees_it():
    program = f"""
import sys, torch
from {DeviceLock.__module__} import DeviceLock
print((lock := DeviceLock(torch.device("cpu"))).try_timing(), flush=True)
sys.stdin.read()
"""
    lock = DeviceLock(torch.device("cpu"))
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert lock.try_checking() and not lock.try_timing()
        holder.send_signal(signal.SIGKILL)
    assert lock.try_timing()
