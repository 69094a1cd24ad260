"""Hazards in what surrounds a call: stale memory, another stream, another current device."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from popcorn.measure.trial import Trial
from popcorn.torch_private import TorchDispatchMode, spin_gpu

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted")
_LATE_BY_CYCLES = 4_000_000


class _PoisonedAllocations(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__.partition(".")[0] in _ALLOCATORS and result.is_floating_point():
            result.fill_(torch.nan)
        return result


def _poison_free_memory(copies: list[Tensor]) -> None:
    """For compiled code, which allocates without torch's dispatcher: the allocator hands these blocks out next."""
    blocks = [torch.full_like(copy, torch.nan) for copy in copies * 3 if copy.is_floating_point()]
    blocks.clear()


def _arrive_late(copies: list[Tensor]) -> None:
    floats = [copy for copy in copies if copy.is_floating_point()]
    values = [copy.clone() for copy in floats]
    for copy in floats:
        copy.fill_(torch.nan)
    torch.cuda.current_stream().synchronize()
    spin_gpu(_LATE_BY_CYCLES)
    for copy, value in zip(floats, values, strict=True):
        copy.copy_(value)


@contextlib.contextmanager
def _side_stream() -> Iterator[None]:
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        torch.cuda.synchronize()


def surroundings(base: Trial) -> Iterator[Trial]:
    strict = replace(base, contract=True)
    # Before torch 2.8 a dispatch mode makes torch.compile give up on a function for good.
    mode = _PoisonedAllocations if hasattr(TorchDispatchMode, "ignore_compile_internals") else contextlib.nullcontext
    yield replace(strict, name="fresh memory holds NaN", context=mode, stage=_poison_free_memory)
    if base.device.type != "cuda":
        return
    yield replace(strict, name="inputs still being written on a side stream", context=_side_stream, stage=_arrive_late)
    if torch.cuda.device_count() > 1:
        other = (base.device.index + 1) % torch.cuda.device_count()
        yield replace(strict, name="another device is current", context=lambda: torch.cuda.device(other))
