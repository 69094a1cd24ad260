"""Packed sequences for references that work on a whole sequence at once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._scan import no_autocast, spans


def each_sequence(
    run: Callable[..., tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    starts: Sequence[Tensor],
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`run` takes `starts`, which have a row a sequence, then `inputs` with the heads first, in at least float32.

    It returns the output, also with the heads first, and the last state.
    """
    inputs = [widened(tensor).transpose(1, 2) for tensor in inputs]
    pieces = [(*starts, *inputs)]
    if cu_seqlens is not None:
        lengths = [end - start for start, end in spans(cu_seqlens, inputs[0].shape[2])]
        pieces = list(zip(*(s.split(1) for s in starts), *(x.split(lengths, 2) for x in inputs), strict=True))
    with no_autocast(inputs[0]):
        outputs, states = zip(*(run(*piece) for piece in pieces), strict=True)
    return torch.cat([output.transpose(1, 2) for output in outputs], 1).contiguous(), torch.cat(states)


def sequence_count(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return len(q) if cu_seqlens is None else len(cu_seqlens) - 1
