"""One way of calling an op, and the findings that it can lead to."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from popcorn.declare.case import dtype_named
from popcorn.declare.spec import Arguments
from popcorn.evidence.record import GRADIENT_OF
from popcorn.torch_private import SHOWS_SAVING_HOOKS, saving_hooks

# Given a random gradient for the output at this position, returns the one to send, or None to leave it unused.
Upstream = Callable[[Tensor, int], Tensor | None]


class Mismatch(Exception):
    """The implementation's numbers are wrong for this case."""


class Breach(Mismatch):
    """The implementation breaks the op's contract, whatever the case."""


class Unjudgeable(Exception):
    """The reference gives no usable truth for this call."""


@dataclass(frozen=True)
class Trial:
    """A wrong result under a `contract` trial is a breach. `extreme` values get the budget for ill-conditioned calls.

    `stage` sees each private copy just before it is used.
    """

    name: str
    arguments: Arguments
    device: torch.device
    trainable: tuple[str, ...]
    autocast: str | None = None
    grad_enabled: bool = True
    upstream: Upstream = lambda gradient, position: gradient
    contract: bool = False
    extreme: bool = False
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    stage: Callable[[list[Tensor]], None] = lambda copies: None

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.grad_enabled), autocast(self.device, self.autocast):
            yield


def autocast(device: torch.device, dtype: str | None) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, dtype_named(dtype), cache_enabled=False) if dtype else contextlib.nullcontext()


@contextlib.contextmanager
def neutral_modes(device: torch.device) -> Iterator[None]:
    """Undoes the caller's modes, since `validate=True` measures from inside somebody's model."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        # Activation checkpointing would count what the judge saves as part of its region.
        if saving_hooks(True) or not SHOWS_SAVING_HOOKS:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield


def as_outputs(result: Any) -> tuple[Any, ...]:
    """Without the None that a tuple holds in place of an optional result."""
    return tuple(each for each in result if each is not None) if isinstance(result, tuple | list) else (result,)


def gaps_in(result: Any) -> tuple[int, ...]:
    return tuple(at for at, each in enumerate(result) if each is None) if isinstance(result, tuple | list) else ()


def with_gaps(outputs: Sequence[Any], gaps: Sequence[int]) -> tuple[Any, ...]:
    result = list(outputs)
    for position in gaps:
        result.insert(position, None)
    return tuple(result)


def output_name(position: int, count: int) -> str:
    return "the output" if count == 1 else f"output {position}"


def gradient_name(argument: str) -> str:
    return f"{GRADIENT_OF} {argument}"


def random_like(like: Tensor, seed: int) -> Tensor:
    """A scalar is kept away from 0 and 1, where ignoring it would go unseen."""
    generator = torch.Generator(like.device).manual_seed(seed)
    fresh = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    return fresh.uniform_(1.5, 3, generator=generator) if like.numel() == 1 else fresh.normal_(generator=generator)
