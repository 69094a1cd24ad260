"""Attention written out: scores, masks and weighted sums, for tensors of [batch, seq, heads, width]."""

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from popcorn.kernels.linear_attention._scan import no_autocast

BLOCK_ELEMENTS = 2**25


def shared(tensor: Tensor, heads: int, axis: int = 1) -> Tensor:
    """One key head for each query head. Neighbouring query heads share theirs."""
    # As a plain int, the group keeps a compiler from reasoning about a quotient of symbols, which is slow.
    group = operator.index(heads) // operator.index(tensor.shape[axis])
    return tensor if group == 1 else tensor.repeat_interleave(group, axis)


def products(q: Tensor, k: Tensor) -> Tensor:
    """[batch, q_heads, queries, keys]."""
    return q.transpose(1, 2) @ shared(k.transpose(1, 2), q.shape[2]).mT


def weighted_sum(weights: Tensor, v: Tensor) -> Tensor:
    return (weights @ shared(v.transpose(1, 2), weights.shape[1])).transpose(1, 2)


def visible(queries: int, keys: int, device: torch.device, causal: bool = True, window: int | None = None) -> Tensor:
    """[queries, keys], where the last query stands at the last key."""
    return within(distances(queries, keys, keys - queries, device), causal, window)


def distances(queries: int, keys: int, first: int, device: torch.device) -> Tensor:
    """How far behind each query each key is, where the first query stands at key `first`."""
    return torch.arange(queries, device=device)[:, None] + first - torch.arange(keys, device=device)


def within(distance: Tensor, causal: bool, window: int | None) -> Tensor:
    seen = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    return seen if window is None else seen & (distance.abs() < window)


def masked(scores: Tensor, seen: Tensor) -> Tensor:
    """Not -inf, which would put NaN in a row that sees nothing."""
    return scores.where(seen, torch.finfo(scores.dtype).min)


def softmax_over(scores: Tensor, seen: Tensor) -> Tensor:
    """A row that sees nothing is zeros."""
    return masked(scores, seen).softmax(-1).where(seen, 0)


def forgotten(g: Tensor, start: int, end: int) -> Tensor:
    """[batch, heads, queries, keys]: the sum of `g` after each key and up to each query from `start` to `end`."""
    total = g[:, :end].transpose(1, 2).cumsum(-1)
    return total[..., start:, None] - total[..., None, :]


def in_blocks(
    part: Callable[[int, int], Tensor], inputs: Sequence[Tensor], elements: int, axis: int = 1, most: int | None = None
) -> Tensor:
    """Joins `part(start, end)` over an axis of the first input, without autocast.

    Each index costs `elements` of scratch. So that all the scores are never held at once, a large call is cut into
    blocks, which its backward recomputes. A compiler that traces it gets one block, since it cannot loop over a length.
    """

    def block(start: int, end: int, *watched: Tensor) -> Tensor:
        with no_autocast(inputs[0]):
            return part(start, end)

    count = inputs[0].shape[axis]
    if torch.compiler.is_compiling() or isinstance(count * elements, torch.SymInt):
        return block(0, count)
    step = max(1, min(BLOCK_ELEMENTS // max(elements, 1), most or count))
    if count <= step:
        return block(0, count)
    edges = [(start, min(start + step, count)) for start in range(0, count, step)]
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return torch.cat([block(*edge) for edge in edges], axis)
    # Given the inputs, autograd notices one that is changed in place before the backward.
    blocks = [checkpoint(block, *edge, *inputs, use_reentrant=False, preserve_rng_state=False) for edge in edges]
    return torch.cat(blocks, axis)
