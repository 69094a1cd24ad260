"""The one chunked recurrence: S = diag(exp(g)) S, then S = S + k u^T, where u is v, or beta (v - S^T k).

All that does not depend on the state is computed for many chunks at once, so that a step is few launches.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn.chunked.decay import Decayed, decayed
from popcorn.backends.popcorn.chunked.layout import Batched, Packed
from popcorn.kernels.linear_attention._scan import no_autocast, spans
from popcorn.kernels.linear_attention._stateful import scale_for

# The elements of the keys that are worked on at once: what a CPU's cache holds, or what bounds a GPU's temporaries.
CPU_ELEMENTS, GPU_ELEMENTS = 2**18, 2**25


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(tuple(pieces))


def _split(tensor: Tensor | None, sizes: list[int]) -> Sequence[Any]:
    return [tensor] * len(sizes) if tensor is None or len(sizes) == 1 else tensor.split(sizes)


def _grouped(active: list[int], most: int) -> list[list[int]]:
    """Runs of steps with at most `most` chunks between them, or single steps that have more."""
    groups: list[list[int]] = []
    room = 0
    for count in active:
        if count > room:
            groups.append([])
            room = most
        groups[-1].append(count)
        room -= count
    return groups


class _Carry:
    """The states of the sequences that go on, with a row for each head, and those of the ones that have ended."""

    def __init__(self, state: Tensor) -> None:
        self.state = state
        self._ended: list[Tensor] = []

    def steps(self, rows: list[int], *tensors: Tensor | None) -> Iterator[tuple[Any, ...]]:
        """Each step's part of the tensors, while `state` holds that step's rows."""
        for count, *parts in zip(rows, *(_split(tensor, rows) for tensor in tensors), strict=True):
            if count < len(self.state):
                self.state, ended = self.state.split([count, len(self.state) - count])
                self._ended.append(ended)
            yield self.state, *parts

    def final(self) -> Tensor:
        return _joined([self.state, *reversed(self._ended)])


def _add(carry: _Carry, rows: list[int], within: Decayed, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the state before each chunk, and each token's u."""
    states = []
    for state, whole, added in carry.steps(rows, within.whole, within.keys.mT @ v):
        states.append(state)
        carry.state = torch.addcmul(added, state, whole)
    return _joined(states), v


def _correct(carry: _Carry, rows: list[int], within: Decayed, v: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """`_add` for a delta rule. A token's u depends on the earlier ones in its chunk, which is a triangular system."""
    identity = torch.eye(v.shape[1], dtype=v.dtype, device=v.device)
    inverse = torch.linalg.solve_triangular(beta * within.scores[1], identity, upper=False, unitriangular=True)
    states, written = [], []
    steps = carry.steps(rows, within.whole, within.readers[1], within.keys.mT, v, inverse * beta.mT)
    for state, whole, readers, keys, values, mixing in steps:
        u = torch.bmm(mixing, torch.baddbmm(values, readers, state, alpha=-1))
        states.append(state)
        written.append(u)
        carry.state = torch.baddbmm(state, keys, u) if whole is None else (state * whole).baddbmm_(keys, u)
    return _joined(states), _joined(written)


def _as_rows(chunks: Tensor | None) -> Any:
    """[rows, size, width] in float32, by one copy."""
    if chunks is None:
        return None
    return chunks.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(0, -3)


def _advance(carry: _Carry, rows: list[int], scale: float, *chunks: Tensor | None) -> Tensor:
    """The outputs of some steps, from their chunks of q, k, v, g and beta."""
    q, k, v, g, beta = map(_as_rows, chunks)
    q = q * scale
    within = decayed((q,) if beta is None else (q, k), k, g)
    states, u = _add(carry, rows, within, v) if beta is None else _correct(carry, rows, within, v, beta)
    return torch.bmm(within.readers[0], states).baddbmm_(within.scores[0], u)


def chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    """`g` and `beta` have four axes too. The last is 1, or for `g` may be `key_dim`."""
    batch, seq, heads, key_dim = q.shape
    layout = Batched(batch, seq) if cu_seqlens is None else Packed(spans(cu_seqlens, seq), q.device)
    if initial_state is None:
        carry = _Carry(q.new_zeros(layout.sequences * heads, key_dim, v.shape[3], dtype=torch.float32))
    else:
        carry = _Carry(layout.longest_first(initial_state).float().flatten(0, 1))

    elements = CPU_ELEMENTS if q.is_cpu else GPU_ELEMENTS
    groups = _grouped(layout.active, elements // (heads * layout.size * key_dim))
    sizes, scale = [*map(layout.extent, groups)], scale_for(softmax_scale, q)
    pieces = (_split(tensor if tensor is None else layout.cut(tensor), sizes) for tensor in (q, k, v, g, beta))
    with no_autocast(q):
        outputs = [
            _advance(carry, [count * heads for count in group], scale, *chunks).unflatten(0, (-1, heads)).to(v.dtype)
            for group, *chunks in zip(groups, *pieces, strict=True)
        ]
        output = layout.join(outputs)
        return (output, layout.as_given(carry.final().unflatten(0, (-1, heads)))) if output_final_state else output
