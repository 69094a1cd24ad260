"""The router's choices as rows, one for each choice, sorted by expert. The host never learns how many an expert has."""

from typing import NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn.routed import routing_kernels as kernels
from popcorn.backends.popcorn.routed import tiles


class Routing(NamedTuple):
    """`choices`, `shares` and `places` are by token. A place is the choice's row, or -1 if it names no expert.

    `tokens` and `row_shares` are by row. Expert `e` has the rows from `edges[e]` to `edges[e + 1]`, and those past the
    last edge are never written. Each entry of `table` is a tile's expert, its first row and its expert's end.
    """

    choices: Tensor
    shares: Tensor
    tokens: Tensor
    row_shares: Tensor
    places: Tensor
    edges: Tensor
    table: Tensor

    @staticmethod
    def of(choices: Tensor, shares: Tensor, experts: int, height: int) -> "Routing":
        count, top_k = choices.numel(), choices.shape[1]
        entries = count // height + min(experts, count)
        tokens, places, edges, table = (
            choices.new_empty(shape, dtype=torch.int32) for shape in (count, count, experts + 1, (entries, 3))
        )
        routing = Routing(choices, shares, tokens, shares.new_empty(count), places, edges, table)
        _, block, warps = tiles.SORTING
        kernels.sort.launch(experts, warps, *routing, count, top_k, experts, entries, height, block)
        return routing

    @property
    def experts(self) -> int:
        return self.edges.shape[0] - 1

    def spread(self, values: Tensor) -> Tensor:
        """Each row's token."""
        count, width, (height, block, warps) = self.tokens.shape[0], values.shape[1], tiles.SPREADING
        rows = values.new_empty(count, width)
        kernels.spread.launch(
            -(-count // height) * -(-width // block), warps,
            values, self.tokens, self.edges, rows, self.experts, width, height, block,
        )  # fmt: skip
        return rows

    def combine(self, rows: Tensor, bias: Tensor | None, result: Tensor) -> Tensor:
        (tokens, top_k), width, (_, block, warps) = self.choices.shape, rows.shape[1], tiles.COMBINING
        kernels.combine.launch(
            tokens * -(-width // block), warps,
            rows, self.places, self.choices, self.shares, bias, result, top_k, width, block,
        )  # fmt: skip
        return result

    def share_gradient(self, partial: Tensor, upstream: Tensor, bias: Tensor | None) -> Tensor:
        (count, parts), result = partial.shape, torch.empty_like(self.shares)
        height, block, warps = tiles.SHARE_SUMS if bias is None else tiles.SPREADING
        kernels.share_gradient.launch(
            -(-count // height), warps,
            partial, self.places, self.choices, upstream, bias, result,
            count, result.shape[1], parts, upstream.shape[1], height, block,
        )  # fmt: skip
        return result

    def bias_gradient(self, upstream: Tensor, by_token: bool, dtype: torch.dtype) -> Tensor:
        width, (height, block, warps) = upstream.shape[1], tiles.BIAS_SUMS
        result = upstream.new_empty(self.experts, width, dtype=dtype)
        kernels.bias_gradient.launch(
            self.experts * -(-width // block), warps,
            upstream, self.tokens if by_token else None, self.row_shares, self.edges, result, width, height, block,
        )  # fmt: skip
        return result
