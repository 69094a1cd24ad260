"""The token loop that the recurrences' references share."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from popcorn import ArgumentError
from popcorn.kernels._precision import widened

# Takes the state and one token of each input, and returns that token's output and the next state.
Step = Callable[..., tuple[Tensor, Tensor]]
# A state for every token would not fit, so the backward of a long call recomputes this many at a time.
STRETCH = 256


def no_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def spans(cu_seqlens: Tensor, total: int) -> list[tuple[int, int]]:
    """Where each packed sequence starts and ends."""
    return spans_between(cu_seqlens.tolist(), total)


def spans_between(edges: list[int], total: int) -> list[tuple[int, int]]:
    if edges[:1] != [0] or edges[-1] != total or edges != sorted(edges):
        raise ArgumentError(f"argument 'cu_seqlens': expected boundaries that rise from 0 to {total}, got {edges}")
    return list(itertools.pairwise(edges))


def _walk(step: Step, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for token in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
        output, state = step(state, *token)
        outputs.append(output)
    return torch.stack(outputs, 1), state


def _sequence(step: Step, state: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    length = inputs[0].shape[1]
    if length == 0:
        # One made-up token gives the output's shape, and keeps it in the graph.
        padded = [tensor.sum(1, keepdim=True) for tensor in inputs]
        return _walk(step, state, *padded)[0][:, :0], state.clone()
    if length <= STRETCH or not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return _walk(step, state, *inputs)
    outputs = []
    for stretch in zip(*(tensor.split(STRETCH, 1) for tensor in inputs), strict=True):
        output, state = checkpoint(_walk, step, state, *stretch, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return torch.cat(outputs, 1), state


def scan(
    step: Step,
    inputs: Sequence[Tensor],
    state_shape: Sequence[int],
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `step` along axis 1, in at least float32. Returns the outputs, and each sequence's last state."""
    inputs = [widened(tensor) for tensor in inputs]
    first = inputs[0]
    count = len(first) if cu_seqlens is None else len(cu_seqlens) - 1
    states = first.new_zeros(count, *state_shape) if initial_state is None else widened(initial_state)
    with no_autocast(first):
        if cu_seqlens is None:
            return _sequence(step, states, inputs)
        lengths = [end - start for start, end in spans(cu_seqlens, first.shape[1])]
        pieces = zip(states.split(1), *(tensor.split(lengths, 1) for tensor in inputs), strict=True)
        outputs, finals = zip(*(_sequence(step, state, piece) for state, *piece in pieces), strict=True)
        return torch.cat(outputs, 1), torch.cat(finals)
