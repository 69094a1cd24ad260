"""Cuts sequences, in rows or packed, into tiles of tokens, with no table and no wait for the GPU.

Packed sequence `s` has the tiles from `edges[s] // ROWS + s`: always enough and at least one, so some are spare.
Strides count units of 8 elements, so that none is specialised on and loads are still wide.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from popcorn.kernels._adapting import dense

UNIT = tl.constexpr(8)
PROBES = tl.constexpr(128)
# Offsets within a tile have 32 bits.
_LONGEST_TOKEN_STRIDE = 2**23


def as_edges(cu_seqlens: Tensor | None) -> Tensor | None:
    return None if cu_seqlens is None else dense(cu_seqlens.to(torch.int32))


def count_sequences(x: Tensor, edges: Tensor | None) -> int:
    return x.shape[0] if edges is None else edges.shape[0] - 1


def count_tiles(x: Tensor, edges: Tensor | None, rows: int) -> int:
    return x.shape[0] * -(-x.shape[1] // rows) if edges is None else x.shape[1] // rows + edges.shape[0] - 1


def readable(tensor: Tensor, unit: int = UNIT.value) -> Tensor:
    """Each token dense, and a whole number of units from the next. A slice of a wider projection is not copied."""
    if tensor.is_contiguous():
        return dense(tensor)
    batch, token, *inner = tensor.stride()
    within = inner[-1] == 1 and (len(inner) == 1 or tensor.shape[2] == 1 or inner[0] == tensor.shape[3])
    aligned = batch % unit == token % unit == tensor.data_ptr() % 16 == 0
    return tensor if within and aligned and token < _LONGEST_TOKEN_STRIDE else tensor.contiguous()


def strides(tensor: Tensor, unit: int = UNIT.value) -> tuple[int, int]:
    return tensor.stride(0) // unit, tensor.stride(1) // unit


@triton.jit
def span(edges_ptr: tl.tensor, sequence: tl.tensor, seq: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A sequence's row in the batch, its first token there, its length and its first tile."""
    length = seq.to(tl.int32)
    if edges_ptr is None:
        row, start, count = sequence, sequence * 0, length
        tile = sequence * ((length + ROWS - 1) // ROWS)
    else:
        # Boundaries are never checked, so they are kept inside the tensors.
        start = tl.minimum(tl.maximum(tl.load(edges_ptr + sequence), 0), length)
        count = tl.minimum(tl.maximum(tl.load(edges_ptr + sequence + 1), start), length) - start
        row, tile = sequence * 0, start // ROWS + sequence
    return row.to(tl.int64), start.to(tl.int64), count, tile


@triton.jit
def locate(
    edges_ptr: tl.tensor, tile: tl.tensor, sequences: tl.tensor, seq: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's sequence, that one's row, first token and length, and the tile's first place within it."""
    if edges_ptr is None:
        sequence = tile // ((seq.to(tl.int32) + ROWS - 1) // ROWS)
    else:
        sequence, reach = tile * 0, sequences.to(tl.int32)
        while reach > 1:
            reach = (reach + PROBES - 1) // PROBES
            probes = sequence + tl.arange(0, PROBES) * reach
            edges = tl.load(edges_ptr + probes, probes < sequences, 0)
            passed = (probes > sequence) & (probes < sequences) & (edges // ROWS + probes <= tile)
            sequence += tl.sum(passed.to(tl.int32)) * reach
    row, start, count, first_tile = span(edges_ptr, sequence, seq, ROWS)
    return sequence.to(tl.int64), row, start, count, tl.maximum(tile - first_tile, 0) * ROWS
