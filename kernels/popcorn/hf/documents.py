"""Causal attention within each document of a batch, with no mask."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.transfer import to_device
from popcorn.kernels import attn, attn_varlen
from popcorn.kernels.attention._flash import flash_takes
from popcorn.kernels.attention._longest import with_longest

# The keyword under which a model hands its `Documents` down, so that a checkpoint's second pass gets the same.
DOCUMENTS = "popcorn_documents"


def no_mask(device: torch.device) -> Tensor:
    """Given a mask with four axes, transformers builds none."""
    return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device)


class Documents:
    """The runs of tokens that attend to themselves. If `packed` they outnumber the rows; if `dense` they are the rows.

    It is neither a tuple nor a dataclass, since FSDP rebuilds those.
    """

    def __init__(self, lengths: list[int], device: torch.device, packed: bool = False, dense: bool = False) -> None:
        self.lengths, self.longest, self.packed, self.dense = lengths, max(lengths), packed, dense
        self._starts = [0, *itertools.accumulate(lengths)]
        edges = torch.tensor(self._starts, dtype=torch.int32, device="cpu")
        self.edges = with_longest(to_device(edges, device), self.longest)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        """It takes what `attn` takes."""
        *_, softcap, _, dropout_p = options
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), self.edges.to(q.device)
        # With dropout only the reference runs, and where it has a kernel it does not wait for the GPU.
        if dropout_p and softcap is None and flash_takes(q, k, v, dropout_p):
            output = attn_varlen(*packed, *options)
        else:
            output = attn_varlen.lean(*packed, *options, otherwise=self._without_kernel)
        return output.unflatten(0, q.shape[:2])  # type: ignore[no-any-return]

    @functools.cached_property
    def _rectangles(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        """Shapes that hold documents of like length, the token in each of their places, and each token's place."""
        by_width = defaultdict(list)
        for start, length in zip(self._starts, self.lengths, strict=False):
            width = min(1 << (length - 1).bit_length(), self.longest) if self.packed else self.longest
            by_width[width].append((start, length))
        tokens, real = [], []
        for width, members in by_width.items():
            starts, lengths = torch.tensor(members, device="cpu").T[..., None]
            columns = torch.arange(width, device="cpu")
            tokens.append((starts + columns % lengths).flatten())
            real.append((columns < lengths).flatten())
        token_at, kept = torch.cat(tokens), torch.cat(real).nonzero()[:, 0]
        place_of = torch.empty_like(kept).index_copy_(0, token_at[kept], kept)
        shapes = [(len(members), width) for width, members in by_width.items()]
        return shapes, to_device(token_at, self.edges.device), to_device(place_of, self.edges.device)

    def _without_kernel(self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *options: Any) -> Tensor:
        """A few dense calls, and no wait for the GPU. What pads a document comes after it, so it is never seen."""
        shapes, *indices = self._rectangles
        token_at, place_of = (each.to(q.device) for each in indices)
        pieces = (each.index_select(0, token_at).split([rows * width for rows, width in shapes]) for each in (q, k, v))
        outputs = [
            attn.reference(*(each.unflatten(0, shape) for each in inputs), *options).flatten(0, 1)
            for shape, *inputs in zip(shapes, *pieces, strict=True)
        ]
        return torch.cat(outputs).index_select(0, place_of)
