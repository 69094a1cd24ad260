"""The documents in a mixer's call, and how a recurrence that knows nothing of them is kept within each."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.hf.documents import Documents
from popcorn.kernels.linear_attention._scan import spans

# A recurrence pads shorter documents to a chunk anyway.
_SHORTEST_RECTANGLE = 64
# Takes `output_final_state` and tensors of [batch, seq, ...]. Returns the output, and the states or None.
Recurrence = Callable[..., tuple[Tensor, Any]]


class Packing:
    """Documents that lie end to end in a batch's rows. `edges` counts through the rows, as through one."""

    def __init__(self, edges: Tensor, rows: int, length: int, documents: Documents | None = None) -> None:
        self.edges, self.rows, self.length, self._documents = edges, rows, length, documents

    @functools.cached_property
    def _lengths(self) -> list[int]:
        if self._documents is not None:
            return self._documents.lengths
        return [end - start for start, end in spans(self.edges, self.rows * self.length)]

    def joined(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows == 1 else tensor.flatten(0, 1)[None]

    def in_rows(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows == 1 else tensor.squeeze(0).unflatten(0, (self.rows, self.length))

    def last_of_rows(self, states: Tensor) -> Tensor:
        """A cache holds one state for each row."""
        ends = torch.arange(1, self.rows + 1, device=states.device, dtype=self.edges.dtype) * self.length
        return states[torch.searchsorted(self.edges, ends) - 1]

    def spaced(self, convolve: Callable[[Tensor], Tensor], x: Tensor, gap: int) -> Tensor:
        """Puts `gap` zeros before each document. Both take [1, tokens, channels]."""
        token = torch.arange(x.shape[1], device=x.device, dtype=self.edges.dtype)
        places = token + gap * torch.searchsorted(self.edges, token, right=True)
        spread = x.new_zeros(1, x.shape[1] + gap * (len(self.edges) - 1), x.shape[2]).index_copy(1, places, x)
        return convolve(spread).index_select(1, places)

    def in_rectangles(self, run: Recurrence, with_states: bool, tensors: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """Gives each document a row, beside those of like length. Zeros fill it, which must leave a state as it is."""
        lengths, alike = self._lengths, defaultdict(list)
        was_padded = self._documents is not None
        for at, length in enumerate(lengths):
            alike[was_padded or (max(length, _SHORTEST_RECTANGLE) - 1).bit_length()].append(at)
        pieces = [tensor.squeeze(0).split(lengths) for tensor in tensors]
        outputs: list[Any] = [None] * len(lengths)
        states = outputs.copy()
        for members in alike.values():
            width = max(1, *(lengths[at] for at in members))
            output, final = run(with_states, *(_stacked([each[at] for at in members], width) for each in pieces))
            for row, (at, tokens) in enumerate(zip(members, output.unbind(), strict=True)):
                outputs[at], states[at] = tokens[: lengths[at]], final[row] if with_states else None
        return torch.cat(outputs)[None], torch.stack(states) if with_states else None


def _stacked(pieces: list[Tensor], width: int) -> Tensor:
    return torch.stack([F.pad(each, (0, 0) * (each.dim() - 1) + (0, width - len(each))) for each in pieces])


def packing_of(hidden: Tensor, documents: Documents | None, edges: Tensor | None, ids: Tensor | None) -> Packing | None:
    """From the patch's documents, or the caller's `cu_seq_lens_q` or `seq_idx`. None if each row is one document."""
    rows, length = hidden.shape[:2]
    # Positions mark documents for attention alone, as they do in the unpatched model.
    documents = None if documents is not None and documents.packed else documents
    if documents is not None:
        edges = documents.edges
    elif edges is not None:
        # Kernels leave unwritten what no document covers, so padding after the last one joins it.
        edges = F.pad(F.pad(edges[1:-1], (1, 0)), (0, 1), value=rows * length)
    elif ids is None:
        return None
    else:
        starts = F.pad(ids.diff() != 0, (1, 0), value=True).expand(rows, length).flatten()
        edges = F.pad(starts, (0, 1), value=True).nonzero()[:, 0]
    return Packing(edges.to(hidden.device).contiguous(), rows, length, documents) if len(edges) > rows + 1 else None
