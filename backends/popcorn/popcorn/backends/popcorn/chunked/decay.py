"""What the gates do within a chunk.

Each decay is made from the gates between its own two tokens. A ratio or a difference of running totals would overflow,
or lose the gentle gates that follow a strong one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.kernels._adapting import private_copy, refuse_second_order


class Decayed(NamedTuple):
    """Every tensor has a leading axis of chunks. The readers are the queries, and the keys too under a delta rule."""

    # For each reader, [size, size]: its product with each key up to its own, as decayed by then. Zero after that.
    scores: Sequence[Tensor]
    # Each reader, times the decay since the chunk began.
    readers: Sequence[Tensor]
    # Times the decay until the chunk ends.
    keys: Tensor
    # The whole chunk's decay, shaped to multiply a state.
    whole: Tensor | None


def decayed(readers: Sequence[Tensor], k: Tensor, g: Tensor | None) -> Decayed:
    if g is None:
        return Decayed([(reader @ k.mT).tril_() for reader in readers], readers, k, None)
    if g.shape[2] == 1:
        # Entry [i, j] sums the gates after token j, up to token i.
        between = g.expand(-1, -1, g.shape[1]).tril(-1).cumsum(1).exp().tril()
        since_start = g.cumsum(1).exp()
        scores = [reader @ k.mT * between for reader in readers]
        keys = k * between[:, -1, :, None]
        return Decayed(scores, [reader * since_start for reader in readers], keys, since_start[:, -1:])
    keys, whole, *rest = _ByFeature.apply(k, g, *readers)
    return Decayed(rest[: len(readers)], rest[len(readers) :], keys, whole.mT)


def _halves(tensor: Tensor, half: int) -> tuple[Tensor, ...]:
    """The earlier and the later half of every block of `2 * half` tokens, as views."""
    return tensor.view(-1, 2, half, tensor.shape[2]).unbind(1)


def _across(scores: Tensor, half: int) -> Tensor:
    """A view of the scores between each block's later readers and earlier keys: [chunks, blocks, half, half]."""
    chunks, size, _ = scores.shape
    blocks = scores.view(chunks, -1, 2, half, size // (2 * half), 2, half)[:, :, 1, :, :, 0]
    return blocks.diagonal(0, 1, 3).permute(0, 3, 1, 2)


class _ByFeature(torch.autograd.Function):
    """A gate for each key feature cannot be taken out of a product. But between a block's two halves it splits at the
    middle, into a factor for the reader and one for the key, both at most 1. So blocks double in size from one token.

    Autograd would copy every tensor whole several times at each doubling, where these work in place on one half.
    """

    @staticmethod
    def forward(ctx: Any, k: Tensor, g: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        chunks, size, _ = k.shape
        totals, keys = g.exp(), private_copy(k)
        readers = [reader * totals for reader in given]
        scores = [torch.diag_embed((reader * k).sum(2)) for reader in given]
        saved = [k, *given]
        for level in range(size.bit_length() - 1):
            half = 1 << level
            first, second = _halves(totals, 1)
            early, lates = _halves(keys, half)[0], [_halves(reader, half)[1] for reader in readers]
            if any(ctx.needs_input_grad):
                saved += [totals, private_copy(early), *map(private_copy, lates)]
            for late, score in zip(lates, scores, strict=True):
                _across(score, half).copy_((late @ early.mT).view(chunks, -1, half, half))
                late.mul_(first)
            early.mul_(second)
            totals = first * second
        ctx.save_for_backward(g, totals, *saved)
        return keys, totals, *scores, *readers

    @staticmethod
    def backward(ctx: Any, d_keys: Tensor, d_whole: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        refuse_second_order()
        count = len(rest) // 2
        g, whole, k, *saved = ctx.saved_tensors
        given, saved = saved[:count], saved[count:]
        d_scores = [each.contiguous() for each in rest[:count]]
        d_keys, *d_readers = map(private_copy, (d_keys, *rest[count:]))
        # The gradient of the sum of each block's gates, which every gate in the block shares.
        d_sums = d_whole * whole
        for level in reversed(range(k.shape[1].bit_length() - 1)):
            half = 1 << level
            (totals, early, *lates), saved = saved[-2 - count :], saved[: -2 - count]
            first, second = _halves(totals, 1)
            d_early = _halves(d_keys, half)[0].mul_(second)
            d_first, d_second = d_sums, d_sums + (d_early * early).sum(1, keepdim=True)
            for late, d_reader, d_score in zip(lates, d_readers, d_scores, strict=True):
                d_late = _halves(d_reader, half)[1].mul_(first)
                d_first = d_first + (d_late * late).sum(1, keepdim=True)
                d_across = _across(d_score, half).reshape(-1, half, half)
                d_late.add_(d_across @ early)
                d_early.add_(d_across.mT @ late)
            d_sums = torch.cat((d_first, d_second), 1).flatten(0, 1)[:, None]
        d_g, totals = d_sums.view_as(g), g.exp()
        for reader, d_reader, d_score in zip(given, d_readers, d_scores, strict=True):
            d_own = d_score.diagonal(0, 1, 2)[..., None]
            d_g.addcmul_(d_reader.mul_(totals), reader)
            d_reader.addcmul_(d_own, k)
            d_keys.addcmul_(d_own, reader)
        return d_keys, d_g, *d_readers
