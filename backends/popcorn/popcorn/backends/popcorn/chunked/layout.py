"""Cuts sequences into chunks, in the order in which a scan meets them.

Every sequence's first chunk comes first, then every second chunk, and so on. Longer sequences come earlier, so those
that a step still needs are always the first few. Zeros fill each last chunk, and leave a state as it is.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

LARGEST_CHUNK = 64


def chunk_size(length: int) -> int:
    """A power of two, which short sequences do not have to be padded far to reach."""
    return min(LARGEST_CHUNK, 1 << (length - 1).bit_length())


class Batched:
    """Sequences of one length. `active` has, for each step, the number of sequences that it advances."""

    def __init__(self, batch: int, length: int) -> None:
        self.sequences, self.length = batch, length
        self.size = chunk_size(length)
        self.active = [batch] * -(-length // self.size)

    def cut(self, tensor: Tensor) -> Tensor:
        """[batch, seq, heads, width] as [step, batch, heads, size, width]."""
        if spare := -self.length % self.size:
            tensor = F.pad(tensor, (0, 0, 0, 0, 0, spare))
        return torch.unflatten(tensor, 1, (-1, self.size)).permute(1, 0, 3, 2, 4)

    def extent(self, active: list[int]) -> int:
        """How much of the first axis of a cut tensor these steps take."""
        return len(active)

    def join(self, pieces: list[Tensor]) -> Tensor:
        """Undoes `cut`, from pieces of [chunks, heads, size, width]."""
        steps = [piece.unflatten(0, (-1, self.sequences)).permute(1, 0, 3, 2, 4) for piece in pieces]
        tokens = torch.cat(steps, 1).flatten(1, 2)
        return (tokens if tokens.shape[1] == self.length else tokens[:, : self.length]).contiguous()

    def longest_first(self, states: Tensor) -> Tensor:
        return states

    def as_given(self, states: Tensor) -> Tensor:
        return states


class Packed:
    """Sequences that lie end to end in a batch of one, with the same interface."""

    def __init__(self, spans: list[tuple[int, int]], device: torch.device) -> None:
        self.sequences, total = len(spans), spans[-1][1]
        self.size = size = chunk_size(-(-total // self.sequences))
        starts, ends = torch.tensor(spans, device="cpu").unbind(1)
        lengths = ends - starts
        order = lengths.argsort(descending=True, stable=True)
        rank = order.argsort()
        ending = ((lengths + size - 1) // size).bincount()
        self.active: list[int] = (self.sequences - ending.cumsum(0)[:-1]).tolist()
        first_chunks = torch.tensor([0, *itertools.accumulate(self.active)], device="cpu")

        sequence = torch.repeat_interleave(lengths)
        position = torch.arange(total, device="cpu") - starts[sequence]
        slots = (first_chunks[position // size] + rank[sequence]) * size + position % size
        self._slots, self._order, self._rank = (index.to(device) for index in (slots, order, rank))

    def cut(self, tensor: Tensor) -> Tensor:
        tokens = tensor.squeeze(0)
        padded = tokens.new_zeros(sum(self.active) * self.size, *tokens.shape[1:]).index_copy_(0, self._slots, tokens)
        return torch.unflatten(padded, 0, (-1, self.size)).transpose(1, 2)

    def extent(self, active: list[int]) -> int:
        return sum(active)

    def join(self, pieces: list[Tensor]) -> Tensor:
        return torch.cat([piece.transpose(1, 2) for piece in pieces]).flatten(0, 1).index_select(0, self._slots)[None]

    def longest_first(self, states: Tensor) -> Tensor:
        return states.index_select(0, self._order)

    def as_given(self, states: Tensor) -> Tensor:
        return states.index_select(0, self._rank)
