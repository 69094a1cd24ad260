"""Measures a call's memory on a CPU, whose allocator keeps no statistics but reports to the profiler."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

_autograd: Any = torch._C._autograd


def host_memory(forward: Callable[[], Any], step: Callable[[], Any]) -> tuple[int | None, int | None]:
    """The step's peak, and what the forward leaves allocated. Unknown while the user's own profiler runs."""
    if _autograd._profiler_enabled():
        return None, None
    return max(itertools.accumulate(_changes(step), initial=0)), max(0, sum(_changes(forward)))


def _changes(work: Callable[[], Any]) -> list[int]:
    # The legacy profiler starts in microseconds and prints nothing.
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    _autograd._enable_profiler_legacy(config)
    try:
        result = work()
    finally:
        threads = _autograd._disable_profiler_legacy()
    del result
    events = sorted((event for thread in threads for event in thread), key=lambda event: event.start_us())
    return [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]
