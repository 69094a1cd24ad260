"""One `fill` on several devices. With no GPU here, scripted workers stand in for those of GPUs."""

import os
import types
from collections import defaultdict
from dataclasses import replace
from multiprocessing import Pipe

import pytest
import torch

from popcorn import KERNELS
from popcorn.bench.cli import main
from popcorn.checks.worker import Reply
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import Timing
from popcorn.evidence.store import local_store
from popcorn.implementations.backends import Refusal

FILL = ["fill", "softmax", "swiglu", "geglu", "rms_norm", "--backend", "torch", "--limit", "2"]


class Worker:
    """Answers a check at once. It holds a timing until every device that it `waits_for` has begun one."""

    def __init__(self, rig, device):
        self.rig, self.device = rig, device
        self.connection, self._theirs = Pipe()
        self.order, self.paused_at, self._held = None, None, False
        rig.workers[device.index].append(self)

    busy = property(lambda self: self.order is not None)

    def send(self, order, seconds):
        self.order, self._held = order, bool(order.passed)
        if order.passed:
            beside = [each for each in self.rig.workers[self.device.index] if each is not self]
            assert not any(each.busy and each.paused_at is None for each in beside)
            self.rig.timing.add(self.device.index)
        else:
            self._theirs.send(None)

    def overdue(self):
        if self._held and self.rig.timing >= self.rig.waits_for:
            self._held = False
            self._theirs.send(None)
        return False

    def receive(self):
        self.connection.recv()
        task, passed = self.order
        if passed:
            return Reply(replace(passed, timing=Timing(1.0, 0.0)))
        self.rig.checked[self.device.index].append(task.op)
        definition = KERNELS[task.op].definition
        record = definition.record(definition.named(task.impl), task.planned.case, self.device, "pass", "")
        return Reply(replace(record, thorough=True))

    def pause(self):
        self.paused_at = 0.0

    def resume(self):
        self.paused_at = None

    has_exited = kill = close = lambda self: False


@pytest.fixture
def rig(monkeypatch, tmp_path):
    """`models` names the visible GPUs."""
    rig = types.SimpleNamespace(workers=defaultdict(list), checked=defaultdict(list), timing=set(), waits_for=set())

    def properties(device):
        return types.SimpleNamespace(name=rig.models[device.index], major=9, minor=0, uuid=f"GPU-{device.index}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(rig.models))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 * 2**30,) * 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4), raising=False)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("popcorn.checks.pool.Process", lambda device, modules: Worker(rig, device))
    environment_of.cache_clear()
    yield rig
    environment_of.cache_clear()


def timed_on():
    entries = [entry for op in local_store().ops() for entry in local_store().entries(op)]
    return sorted(entry.environment.device for entry in entries if entry.timing)


def test_gpus_of_one_model_split_the_jobs_and_the_cores_and_time_at_once(rig):
    rig.models, rig.waits_for = ["A", "A"], {0, 1}
    assert main([*FILL, "--budget", "200"]) == 0
    assert timed_on() == ["A"] * 8 and [len(rig.workers[index]) for index in (0, 1)] == [2, 2]
    assert len(rig.checked[0]) == len(rig.checked[1]) == 4 and not set(rig.checked[0]) & set(rig.checked[1])


def test_each_model_of_gpu_gets_records_of_its_own(rig, capsys):
    rig.models = ["A", "B", "A"]
    assert main([*FILL, "--device", "cuda:2"]) == 0 and set(rig.workers) == {2}
    assert main(FILL) == 0 and set(rig.workers) == {1, 2} and timed_on() == ["A"] * 8 + ["B"] * 8
    assert main(FILL) == 0 and "Nothing to measure" in capsys.readouterr().out


def test_a_gpu_that_cannot_run_the_backend_is_left_out(rig, capsys, monkeypatch):
    rig.models = ["Old", "New"]
    KERNELS["softmax"].register("mine")(lambda x: x.softmax(-1))
    mine = KERNELS["softmax"].definition.named("mine")
    monkeypatch.setattr(mine, "machine_refusal", lambda device: None if device.index else Refusal("needs a newer GPU"))
    fill = ["fill", "softmax", "--backend", "mine", "--limit", "1"]
    assert main([*fill, "--device", "cuda:0"]) == 3
    assert main(fill) == 0 and "skipped Old" in capsys.readouterr().err and timed_on() == ["New"] * 2


def test_real_workers_on_two_devices_measure_one_shard(capsys):
    assert main([*FILL, "--shard", "2/2", "--device", "cpu:0,cpu:1"]) == 0
    assert "2 workers on 2 devices" in capsys.readouterr().out and timed_on() == ["cpu"] * 4
    assert main([*FILL, "--shard", "2/2", "--device", "cpu"]) == 0 and "Nothing to measure" in capsys.readouterr().out
