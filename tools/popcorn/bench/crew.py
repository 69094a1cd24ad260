"""Hands jobs to workers. They check in parallel; while one times, the others on its device are paused."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Container, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

from popcorn import KERNELS
from popcorn.bench.agenda import Job, Task
from popcorn.bench.process import Process
from popcorn.bench.terminal import CommandError, Exit
from popcorn.bench.turns import DeviceLock
from popcorn.bench.untuned import labelled
from popcorn.bench.worker import Order, Reply
from popcorn.evidence.record import Record, Status

_CONTEXT_BYTES = 2**30
# Time for the work that paused workers had already queued on the GPU to end.
_DRAIN_SECONDS = 0.1
_POLL_SECONDS = 0.05
# The share of a budget that is kept for timing what has been checked.
_TIMING_SHARE = 0.12


class Outcome(NamedTuple):
    """Unless `final`, the same record comes again with its timing."""

    task: Task
    record: Record | None
    final: bool = True
    problem: str = ""


@dataclass
class _Seat:
    process: Process | None = None
    checks: deque[Task] = field(default_factory=deque)
    timings: deque[Order] = field(default_factory=deque)

    @property
    def idle(self) -> bool:
        return self.process is not None and not self.process.busy

    @property
    def memory(self) -> int:
        return self.process.order.task.memory if self.process and self.process.order else 0


class Team(NamedTuple):
    """Devices of one model, which are interchangeable, and so draw on one list of jobs."""

    devices: Sequence[torch.device]
    jobs: Sequence[Job]


def work(
    staffed: Sequence[tuple[Team, Sequence[int]]], modules: Sequence[str], timeout: float, budget: float
) -> Generator[Outcome, None, None]:
    """Each team comes with the number of workers for each of its devices.

    Stops at the budget even in mid-case; what was in flight is left for the next run.
    """
    with contextlib.ExitStack() as stack:
        crews = []
        for team, sizes in staffed:
            jobs = deque(team.jobs)
            for device, workers in zip(team.devices, sizes, strict=True):
                if workers:
                    crews.append(stack.enter_context(contextlib.closing(Crew(device, modules, workers, timeout, jobs))))
        started = time.monotonic()
        while crews and (spent := time.monotonic() - started) < budget:
            for crew in list(crews):
                if spent > budget * (1 - _TIMING_SHARE):
                    crew.stop_checking()
                crew.hand_out()
                if crew.finished:
                    # It must not keep its device's turn while the others go on.
                    crew.close()
                    crews.remove(crew)
            readable = wait([connection for crew in crews for connection in crew.awaited()], _POLL_SECONDS)
            for crew in crews:
                yield from crew.collect(readable)


class Crew:
    """One device's workers, and its turn to time."""

    def __init__(
        self, device: torch.device, modules: Sequence[str], workers: int, timeout: float, jobs: deque[Job]
    ) -> None:
        self._device, self._modules, self._timeout, self._jobs = device, modules, timeout, jobs
        self._seats = [_Seat() for _ in range(workers)]
        self._timer: _Seat | None = None
        self._turn_begins: float | None = None
        self._unusable: set[str] = set()
        self._room = math.inf
        if device.type == "cuda":
            self._room = 0.9 * torch.cuda.mem_get_info(device)[0] - workers * _CONTEXT_BYTES
        self._lock = DeviceLock(device)

    @property
    def finished(self) -> bool:
        return not self._jobs and not any(seat.checks or seat.timings or seat.memory for seat in self._seats)

    def stop_checking(self) -> None:
        self._jobs.clear()
        for seat in self._seats:
            seat.checks.clear()

    def close(self) -> None:
        if not self._seats:
            return
        processes, self._seats = self._processes(), []
        for process in processes:
            process.kill()
        for process in processes:
            process.close()
        self._lock.close()

    def _processes(self) -> list[Process]:
        return [seat.process for seat in self._seats if seat.process]

    def hand_out(self) -> None:
        timer = self._timer
        if timer is not None and not timer.memory and not (timer.timings and timer.idle):
            self._timer = None
        if self._timer is None:
            self._timer = next((seat for seat in self._seats if self._may_time(seat)), None)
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

    def _may_time(self, seat: _Seat) -> bool:
        return seat.idle and not seat.checks and bool(seat.timings) and self._fits(_timing_memory(seat))

    def _fits(self, memory: int) -> bool:
        """A task that is larger than the room runs when nothing else that is large does."""
        used = sum(seat.memory for seat in self._seats)
        return (
            used + memory <= self._room or memory < _CONTEXT_BYTES / 2 or used < len(self._seats) * _CONTEXT_BYTES / 8
        )

    def _time(self, seat: _Seat) -> None:
        assert seat.process is not None
        if self._turn_begins is None:
            self._pause_all_but(None)
            if not self._lock.try_timing():
                return
            self._turn_begins = time.monotonic() + (_DRAIN_SECONDS if self._device.type == "cuda" else 0)
        if time.monotonic() < self._turn_begins:
            return
        self._pause_all_but(seat.process)
        seat.process.resume()
        if seat.idle:
            seat.process.send(seat.timings.popleft(), self._timeout)

    def _pause_all_but(self, running: Process | None) -> None:
        for process in self._processes():
            if process is not running and process.busy:
                process.pause()

    def _check(self) -> None:
        # A worker that waits for memory to time in must not be overtaken by new large checks for ever.
        held_up = any(seat.idle and seat.timings and not seat.checks for seat in self._seats)
        for seat in self._seats:
            if not (seat.checks or seat.timings or seat.memory) and self._jobs:
                seat.checks.extend(self._jobs.popleft().tasks)
            while seat.checks and seat.checks[0].impl in self._unusable:
                seat.checks.popleft()
            if seat.process is None and (seat.checks or seat.timings):
                seat.process = Process(self._device, self._modules)
            if seat.process is not None and seat.idle and seat.checks:
                memory = seat.checks[0].memory
                if self._fits(memory) and not (held_up and memory > 2 * _CONTEXT_BYTES):
                    seat.process.send(Order(seat.checks.popleft()), self._timeout)

    def awaited(self) -> list["Connection[Any, Any]"]:
        return [process.connection for process in self._processes() if process.busy and process.paused_at is None]

    def collect(self, readable: Container[object]) -> Iterator[Outcome]:
        for seat in self._seats:
            process = seat.process
            if process is None or not process.busy:
                continue
            if process.connection in readable:
                reply = process.receive()
                yield from self._lost(seat, "crash", process.last_words()) if reply is None else self._took(seat, reply)
            elif process.has_exited() and not process.connection.poll():
                yield from self._lost(seat, "crash", process.last_words())
            elif process.has_exited():
                process.resume()
            elif process.overdue():
                yield from self._lost(seat, "timeout", f"no answer in {self._timeout:g} s")

    def _lost(self, seat: _Seat, status: Status, reason: str) -> Iterator[Outcome]:
        assert seat.process is not None
        if seat.process.order is None:
            raise CommandError(f"a worker could not start: {reason}", Exit.CANNOT_RUN)
        task = seat.process.order.task
        subject = KERNELS[task.op].subject
        record = subject.record(subject.named(task.impl), task.planned.case, self._device, status, reason)
        return self._took(seat, Reply(replace(record, thorough=task.planned.thorough), spent=True))

    def _took(self, seat: _Seat, reply: Reply) -> Iterator[Outcome]:
        assert seat.process is not None
        order, seat.process.order = seat.process.order, None
        if reply.spent:
            seat.process.close()
            seat.process = None
        if order is None:
            return
        task, record = order.task, reply.record
        if record is None:
            self._unusable.add(task.impl)
            yield Outcome(task, None, problem=reply.problem)
        elif record.status == "oom" and task.memory < self._room < math.inf:
            # The other workers may be to blame, so it gets one more try with the device to itself.
            seat.checks.append(replace(task, memory=math.ceil(self._room)))
        else:
            if order.passed:
                # Its timing failed, or this is the same record again.
                record = replace(record, thorough=task.planned.thorough)
            if task.untuned:
                record = replace(record, library=labelled(KERNELS[task.op].subject.named(task.impl).library))
            waits = record.status == "pass" and task.planned.timed and not order.passed
            if waits:
                seat.timings.append(Order(task, record))
            yield Outcome(task, record, final=not waits)


def _timing_memory(seat: _Seat) -> int:
    return max(order.task.memory for order in seat.timings)
