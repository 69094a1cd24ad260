"""The grouped products of a mixture, by Triton's kernels or by torch's. Each weight is [experts, width, depth]."""

from typing import NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn.routed import gate_kernels, product_kernels, tiles
from popcorn.backends.popcorn.routed.plain import grouped_mm
from popcorn.backends.popcorn.routed.routing import Routing
from popcorn.kernels.linear._experts import Gate


class Ungated(NamedTuple):
    """`partial` holds terms of the gradient of each row's share."""

    of_projected: Tensor
    hidden: Tensor
    partial: Tensor


class TritonProducts:
    """They read each row straight from its token."""

    def __init__(self, routing: Routing, chosen: tiles.Tiles, gate: Gate) -> None:
        self.routing, self.tiles, self.gate = routing, chosen, gate_kernels.scalars(gate)

    @staticmethod
    def height(chosen: tiles.Tiles) -> int:
        return chosen.plain.height

    def operand(self, values: Tensor) -> Tensor:
        return values

    def gated(self, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> tuple[Tensor | None, Tensor]:
        """The first projection, if it is to be kept, and the hidden features times their rows' shares."""
        routing, tile, (_, width, depth) = self.routing, self.tiles.gated, weight.shape
        count = routing.tokens.shape[0]
        projected, hidden = x.new_empty(count, width) if keep else None, x.new_empty(count, width // 2)
        product_kernels.gated.launch(
            self._programs(width, tile), tile.warps,
            x, routing.tokens, weight, bias, routing.row_shares, routing.table, projected, hidden,
            depth, width // 2, *self.gate, not weight.is_contiguous(), *tile[:3], tile.stages,
        )  # fmt: skip
        return projected, hidden

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        tile, (_, width, depth) = self.tiles.plain, weight.shape
        result = rows.new_empty(rows.shape[0], width)
        product_kernels.plain.launch(
            self._programs(width, tile), tile.warps,
            rows, None, weight, self.routing.table, result,
            depth, width, not weight.is_contiguous(), *tile[:3], tile.stages,
        )  # fmt: skip
        return result

    def ungated(self, upstream: Tensor, weight: Tensor, projected: Tensor) -> Ungated:
        routing, tile, (_, features, depth) = self.routing, self.tiles.ungated, weight.shape
        count = projected.shape[0]
        partial = routing.shares.new_empty(count, -(-features // tile.width))
        found = Ungated(torch.empty_like(projected), projected.new_empty(count, features), partial)
        product_kernels.ungated.launch(
            self._programs(features, tile), tile.warps,
            upstream, routing.tokens, weight, projected, routing.row_shares, routing.table,
            torch.empty_like(found.hidden), *found,
            depth, features, *self.gate, not weight.is_contiguous(), tiles.SLICE, *tile[:3], tile.stages,
        )  # fmt: skip
        return found

    def outer(self, rows: Tensor, operand: Tensor, flipped: bool, dtype: torch.dtype) -> Tensor:
        """Each expert's `rows.T @ operand`, or if `flipped` its transpose, contiguous and rounded once, to `dtype`."""
        routing, tile = self.routing, self.tiles.outer
        sides = (operand, routing.tokens, rows, None) if flipped else (rows, None, operand, routing.tokens)
        height, width = sides[0].shape[1], sides[2].shape[1]
        result = rows.new_empty(routing.experts, height, width, dtype=dtype)
        product_kernels.outer.launch(
            routing.experts * -(-height // tile.height) * -(-width // tile.width), tile.warps,
            *sides, routing.edges, result, height, width, *tile[:3], tile.stages,
        )  # fmt: skip
        return result

    def _programs(self, width: int, tile: tiles.Tile) -> int:
        return self.routing.table.shape[0] * -(-width // tile.width)


class TorchProducts:
    """They need each row copied from its token, and leave the gate to kernels of its own."""

    def __init__(self, routing: Routing, chosen: tiles.Tiles, gate: Gate) -> None:
        self.routing, self.gate, self.ends = routing, gate_kernels.scalars(gate), routing.edges[1:]

    @staticmethod
    def height(chosen: tiles.Tiles) -> int:
        return tiles.GATING[0]

    def operand(self, values: Tensor) -> Tensor:
        return self.routing.spread(values)

    def gated(self, x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> tuple[Tensor | None, Tensor]:
        routing, features, (height, block, warps) = self.routing, weight.shape[1] // 2, tiles.GATING
        projected, hidden = self.times(x, weight), x.new_empty(x.shape[0], features)
        gate_kernels.forward.launch(
            routing.table.shape[0] * -(-features // block), warps,
            projected, bias, routing.row_shares, routing.table, hidden, features, *self.gate, height, block,
        )  # fmt: skip
        return projected if keep else None, hidden

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return grouped_mm(rows, weight.mT, self.ends)

    def ungated(self, upstream: Tensor, weight: Tensor, projected: Tensor) -> Ungated:
        routing, of_hidden, (height, block, warps) = self.routing, self.times(upstream, weight), tiles.GATING
        count, features = of_hidden.shape
        partial = routing.shares.new_empty(count, -(-features // block))
        found = Ungated(torch.empty_like(projected), torch.empty_like(of_hidden), partial)
        gate_kernels.backward.launch(
            -(-count // height) * partial.shape[1], warps,
            of_hidden, projected, routing.row_shares, routing.edges, *found,
            routing.experts, features, *self.gate, height, block,
        )  # fmt: skip
        return found

    def outer(self, rows: Tensor, operand: Tensor, flipped: bool, dtype: torch.dtype) -> Tensor:
        left, right = (operand, rows) if flipped else (rows, operand)
        return grouped_mm(left.T, right, self.ends).to(dtype)
