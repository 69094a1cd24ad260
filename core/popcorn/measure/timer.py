"""Times a call's host work and GPU work apart, and measures its memory."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn.declare.case import Case
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.evidence.garbage import collection_paused
from popcorn.evidence.record import Timing
from popcorn.measure.trial import as_outputs, autocast, neutral_modes, random_like
from popcorn.torch_private import host_allocations, profiler_running, spin_gpu

GPU_SECONDS, CPU_SECONDS = 0.01, 0.05
# More calls than this could fill the GPU's launch queue, which would stall the host.
MOST_QUEUED_CALLS = 15
# A call that keeps the host this long has filled that queue or waited for the GPU, and is not worth many repeats.
SLOW_HOST_SECONDS = 0.05
# A token loop that takes longer is timed once. Its forward must be slow too, or compiling could be the cause.
ONCE_SECONDS = 1.0
_CYCLES_PER_SECOND = 2e9


class Step:
    """One call, with its backward if the case has one."""

    def __init__(self, spec: OpSpec, function: Callable[..., Any], case: Case, arguments: Arguments) -> None:
        private = {name: v.detach().clone() if isinstance(v, Tensor) else v for name, v in arguments.items()}
        self.leaves = [private[name].requires_grad_() for name in case.grad]
        self.device = private[spec.tensors[0].name].device
        self.args, self._kwargs = spec.call(lambda *args, **kwargs: (args, kwargs), private)
        self._function, self._autocast = function, case.autocast
        outputs = self._differentiable(self.forward())
        self.upstream = [random_like(output, seed) for seed, output in enumerate(outputs)]

    def forward(self) -> Any:
        if self._autocast is None:
            return self._function(*self.args, **self._kwargs)
        with autocast(self.device, self._autocast):
            return self._function(*self.args, **self._kwargs)

    def __call__(self) -> None:
        result = self.forward()
        if self.upstream:
            torch.autograd.grad(self._differentiable(result), self.leaves, self.upstream, allow_unused=True)

    @staticmethod
    def _differentiable(result: Any) -> list[Tensor]:
        return [output for output in as_outputs(result) if output.requires_grad]


def time_case(
    spec: OpSpec, function: Callable[..., Any], case: Case, arguments: Arguments, device: torch.device
) -> Timing:
    with neutral_modes(device):
        return time_step(Step(spec, function, case, arguments))


def time_step(step: Step) -> Timing:
    with collection_paused():
        return _time_on_gpu(step) if step.device.type == "cuda" else _time_on_host(step)


def _time_on_host(step: Step) -> Timing:
    finish = getattr(getattr(torch, step.device.type, None), "synchronize", lambda: None)
    step()
    samples = _walls(step, finish, _repeats(_walls(step, finish, 1)[0], CPU_SECONDS, 200))
    peak, held = _host_memory(step.forward, step) if step.device.type == "cpu" else (None, None)
    return Timing(*_summary(samples), peak_bytes=peak, held_bytes=held)


def _time_on_gpu(step: Step) -> Timing:
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    started = time.perf_counter()
    result = step.forward()
    forward_host = time.perf_counter() - started
    held = torch.cuda.memory_allocated() - before
    del result
    torch.cuda.reset_peak_memory_stats()
    first_wall = _walls(step, torch.cuda.synchronize, 1)[0]
    peak = torch.cuda.max_memory_allocated() - before

    if min(first_wall, 10 * forward_host) > ONCE_SECONDS:
        return _by_the_clock([first_wall] * 2, peak, held)
    repeats = _repeats(first_wall, GPU_SECONDS, MOST_QUEUED_CALLS)
    started = time.perf_counter()
    warm_ups = repeats if repeats > 3 else 1
    for _ in range(warm_ups):
        step()
    host = (time.perf_counter() - started) / warm_ups
    if host > SLOW_HOST_SECONDS and first_wall > SLOW_HOST_SECONDS:
        torch.cuda.synchronize()
        return _by_the_clock([first_wall, time.perf_counter() - started], peak, held)
    host_estimate = min(host, 0.005)
    for margin in (1.5, 5.0):
        if samples := _behind_blocker(step, repeats, margin * (host_estimate + 2e-5) * repeats + 2e-4):
            return Timing(*_summary(samples[0]), *_summary(samples[1]), peak, held)
    return _by_the_clock(_walls(step, torch.cuda.synchronize, repeats), peak, held)


def _by_the_clock(seconds: list[float], peak: int, held: int) -> Timing:
    """For a call that waits for the GPU, so that no earlier work can hide any of it."""
    walls = _summary(seconds)
    return Timing(*walls, *walls, peak, held)


def _behind_blocker(step: Step, repeats: int, seconds: float) -> tuple[list[float], list[float]] | None:
    """Queues the calls while the GPU spins, so that it then runs them with no gaps. None if it stopped too soon."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    hosts = []
    torch.cuda.synchronize()
    spin_gpu(int(seconds * _CYCLES_PER_SECOND))
    marks[0].record()
    for mark in marks[1:]:
        started = time.perf_counter()
        step()
        hosts.append(time.perf_counter() - started)
        mark.record()
        if marks[0].query():
            return None
    torch.cuda.synchronize()
    return hosts, [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(marks)]


def _walls(step: Step, finish: Callable[[], None], repeats: int) -> list[float]:
    samples = []
    for _ in range(repeats):
        finish()
        started = time.perf_counter()
        step()
        finish()
        samples.append(time.perf_counter() - started)
    return samples


def _repeats(each: float, seconds: float, most: int) -> int:
    return max(3, min(most, int(seconds / max(each, 1e-7))))


def _summary(seconds: list[float]) -> tuple[float, float]:
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return round(median * 1e6, 2), round((high - low) * 1e6, 2)


def _host_memory(forward: Callable[[], Any], step: Callable[[], Any]) -> tuple[int | None, int | None]:
    """The step's peak, and what the forward leaves allocated. Unknown while the user's own profiler runs."""
    if profiler_running():
        return None, None
    return max(itertools.accumulate(host_allocations(step), initial=0)), max(0, sum(host_allocations(forward)))
