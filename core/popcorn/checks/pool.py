"""Hands jobs to workers. They check in parallel; while one times, the others on its device are paused."""

import contextlib
import math
import os
import time
from collections import deque
from collections.abc import Container, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from popcorn.checks.device_lock import DeviceLock
from popcorn.checks.process import Process
from popcorn.checks.tasks import Job, Order, Reply, Task
from popcorn.checks.untuned import labelled
from popcorn.errors import PopcornError
from popcorn.evidence.record import Record, Status
from popcorn.implementations.catalog import definition_of

CONTEXT_BYTES = 2**30
# Time for the work that paused workers had already queued on the GPU to end.
_DRAIN_SECONDS = 0.1
_POLL_SECONDS = 0.05
# The share of a budget that is kept for timing what has been checked.
_TIMING_SHARE = 0.12


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Outcome(NamedTuple):
    """Unless `final`, the same record comes again with its timing."""

    task: Task
    record: Record | None
    final: bool = True
    problem: str = ""


@dataclass
class _Slot:
    process: Process | None = None
    checks: deque[Task] = field(default_factory=deque)
    timings: deque[Order] = field(default_factory=deque)

    @property
    def idle(self) -> bool:
        return self.process is not None and not self.process.busy

    @property
    def memory(self) -> int:
        return self.process.order.task.memory if self.process and self.process.order else 0


class DeviceGroup(NamedTuple):
    """Devices of one model, which are interchangeable, and so draw on one list of jobs."""

    devices: Sequence[torch.device]
    jobs: Sequence[Job]


def work(
    sized: Sequence[tuple[DeviceGroup, Sequence[int]]], modules: Sequence[str], timeout: float, budget: float
) -> Generator[Outcome, None, None]:
    """Each group comes with the number of workers for each of its devices.

    Stops at the budget even in mid-case; what was in flight is left for the next run.
    """
    with contextlib.ExitStack() as stack:
        pools = []
        for group, sizes in sized:
            jobs = deque(group.jobs)
            for device, workers in zip(group.devices, sizes, strict=True):
                if workers:
                    pools.append(
                        stack.enter_context(contextlib.closing(DevicePool(device, modules, workers, timeout, jobs)))
                    )
        started = time.monotonic()
        while pools and (spent := time.monotonic() - started) < budget:
            for pool in list(pools):
                if spent > budget * (1 - _TIMING_SHARE):
                    pool.stop_checking()
                pool.hand_out()
                if pool.finished:
                    # It must not keep its device's turn while the others go on.
                    pool.close()
                    pools.remove(pool)
            readable = wait([connection for pool in pools for connection in pool.awaited()], _POLL_SECONDS)
            for pool in pools:
                yield from pool.collect(readable)


class DevicePool:
    """One device's workers, and its turn to time."""

    def __init__(
        self, device: torch.device, modules: Sequence[str], workers: int, timeout: float, jobs: deque[Job]
    ) -> None:
        self._device, self._modules, self._timeout, self._jobs = device, modules, timeout, jobs
        self._slots = [_Slot() for _ in range(workers)]
        self._timer: _Slot | None = None
        self._turn_begins: float | None = None
        self._unusable: set[str] = set()
        self._room = math.inf
        if device.type == "cuda":
            self._room = 0.9 * torch.cuda.mem_get_info(device)[0] - workers * CONTEXT_BYTES
        self._lock = DeviceLock(device)

    @property
    def finished(self) -> bool:
        return not self._jobs and not any(slot.checks or slot.timings or slot.memory for slot in self._slots)

    def stop_checking(self) -> None:
        self._jobs.clear()
        for slot in self._slots:
            slot.checks.clear()

    def close(self) -> None:
        if not self._slots:
            return
        processes, self._slots = self._processes(), []
        for process in processes:
            process.kill()
        for process in processes:
            process.close()
        self._lock.close()

    def _processes(self) -> list[Process]:
        return [slot.process for slot in self._slots if slot.process]

    def hand_out(self) -> None:
        timer = self._timer
        if timer is not None and not timer.memory and not (timer.timings and timer.idle):
            self._timer = None
        if self._timer is None:
            self._timer = next((slot for slot in self._slots if self._may_time(slot)), None)
        if self._timer is not None:
            self._time(self._timer)
            return
        self._turn_begins = None
        if not self._lock.try_checking():
            self._pause_all_but(None)
            self._lock.release()
            return
        for process in self._processes():
            process.resume()
        self._check()

    def _may_time(self, slot: _Slot) -> bool:
        return slot.idle and not slot.checks and bool(slot.timings) and self._fits(_timing_memory(slot))

    def _fits(self, memory: int) -> bool:
        """A task that is larger than the room runs when nothing else that is large does."""
        used = sum(slot.memory for slot in self._slots)
        return used + memory <= self._room or memory < CONTEXT_BYTES / 2 or used < len(self._slots) * CONTEXT_BYTES / 8

    def _time(self, slot: _Slot) -> None:
        assert slot.process is not None
        if self._turn_begins is None:
            self._pause_all_but(None)
            if not self._lock.try_timing():
                return
            self._turn_begins = time.monotonic() + (_DRAIN_SECONDS if self._device.type == "cuda" else 0)
        if time.monotonic() < self._turn_begins:
            return
        self._pause_all_but(slot.process)
        slot.process.resume()
        if slot.idle:
            slot.process.send(slot.timings.popleft(), self._timeout)

    def _pause_all_but(self, running: Process | None) -> None:
        for process in self._processes():
            if process is not running and process.busy:
                process.pause()

    def _check(self) -> None:
        # A worker that waits for memory to time in must not be overtaken by new large checks for ever.
        held_up = any(slot.idle and slot.timings and not slot.checks for slot in self._slots)
        for slot in self._slots:
            if not (slot.checks or slot.timings or slot.memory) and self._jobs:
                slot.checks.extend(self._jobs.popleft().tasks)
            while slot.checks and slot.checks[0].impl in self._unusable:
                slot.checks.popleft()
            if slot.process is None and (slot.checks or slot.timings):
                slot.process = Process(self._device, self._modules)
            if slot.process is not None and slot.idle and slot.checks:
                memory = slot.checks[0].memory
                if self._fits(memory) and not (held_up and memory > 2 * CONTEXT_BYTES):
                    slot.process.send(Order(slot.checks.popleft()), self._timeout)

    def awaited(self) -> list["Connection[Any, Any]"]:
        return [process.connection for process in self._processes() if process.busy and process.paused_at is None]

    def collect(self, readable: Container[object]) -> Iterator[Outcome]:
        for slot in self._slots:
            process = slot.process
            if process is None or not process.busy:
                continue
            if process.connection in readable:
                reply = process.receive()
                yield from self._lost(slot, "crash", process.last_words()) if reply is None else self._took(slot, reply)
            elif process.has_exited() and not process.connection.poll():
                yield from self._lost(slot, "crash", process.last_words())
            elif process.has_exited():
                process.resume()
            elif process.overdue():
                yield from self._lost(slot, "timeout", f"no answer in {self._timeout:g} s")

    def _lost(self, slot: _Slot, status: Status, reason: str) -> Iterator[Outcome]:
        assert slot.process is not None
        if slot.process.order is None:
            raise PopcornError(f"a worker could not start: {reason}")
        task = slot.process.order.task
        definition = definition_of(task.op)
        record = definition.record(definition.named(task.impl), task.planned.case, self._device, status, reason)
        return self._took(slot, Reply(replace(record, thorough=task.planned.thorough), spent=True))

    def _took(self, slot: _Slot, reply: Reply) -> Iterator[Outcome]:
        assert slot.process is not None
        order, slot.process.order = slot.process.order, None
        if reply.spent:
            slot.process.close()
            slot.process = None
        if order is None:
            return
        task, record = order.task, reply.record
        if record is None:
            self._unusable.add(task.impl)
            yield Outcome(task, None, problem=reply.problem)
        elif record.status == "oom" and task.memory < self._room < math.inf:
            # The other workers may be to blame, so it gets one more try with the device to itself.
            slot.checks.append(replace(task, memory=math.ceil(self._room)))
        else:
            if order.passed:
                # Its timing failed, or this is the same record again.
                record = replace(record, thorough=task.planned.thorough)
            if task.untuned:
                record = replace(record, library=labelled(definition_of(task.op).named(task.impl).library))
            waits = record.status == "pass" and task.planned.timed and not order.passed
            if waits:
                slot.timings.append(Order(task, record))
            yield Outcome(task, record, final=not waits)


def _timing_memory(slot: _Slot) -> int:
    return max(order.task.memory for order in slot.timings)
