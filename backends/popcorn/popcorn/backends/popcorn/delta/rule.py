"""Launches the kernels. Only the inputs are kept for the backward, which computes each chunk's state again."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn import KERNELS
from popcorn.backends.popcorn.delta import tiles
from popcorn.backends.popcorn.delta.chunks import CHUNK, FACTORS
from popcorn.backends.popcorn.delta.gradients import key_gradient, query_gradient
from popcorn.backends.popcorn.delta.prepare import prepare_chunks
from popcorn.backends.popcorn.delta.scans import scan_forward, scan_reverse
from popcorn.backends.popcorn.delta.step import step_once
from popcorn.backends.popcorn.launch import Kernel
from popcorn.kernels._adapting import dense, needs_grad, private_copy, refuse_second_order
from popcorn.kernels.linear_attention._stateful import scale_for

_CHUNK: int = CHUNK.value
# Offsets within a chunk have 32 bits.
_LONGEST_TOKEN_STRIDE = 2**24
_LARGEST_HALF_GRADIENT = 64


class _Options(NamedTuple):
    scale: float
    normalize: bool
    output_final_state: bool


def _key_block(key_dim: int) -> int:
    return max(64, 1 << (key_dim - 1).bit_length())


def _stride_unit(k: Tensor, v: Tensor) -> int:
    return 1 if (k.shape[3] | v.shape[3]) % 8 else 8


def _readable(tensor: Tensor, unit: int) -> Tensor:
    """Itself if it is, say, a view of a wider projection. A copy if its rows have gaps or are misaligned."""
    batch, token, head, feature = tensor.stride()
    aligned = not ((batch | token | head) % unit or tensor.data_ptr() % 16)
    return tensor if aligned and feature == 1 and token < _LONGEST_TOKEN_STRIDE else private_copy(tensor)


class _Chunks:
    """A call's chunks, prepared, and the launches that use them."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, edges: Tensor | None, options: _Options
    ) -> None:
        (batch, seq, heads, key_dim), (*_, value_heads, value_dim) = q.shape, v.shape
        self._q, self._k, self._v, self._edges, self._options = q, k, v, edges, options
        sequences = batch if edges is None else edges.shape[0] - 1
        self._slots = batch * -(-seq // _CHUNK) if edges is None else seq // _CHUNK + sequences
        self._places, self._state_shape = self._slots * value_heads, (sequences, value_heads, key_dim, value_dim)
        unit, self._keys = _stride_unit(k, v), _key_block(key_dim)
        self._padded = -(-value_dim // tiles.VALUE_UNIT) * tiles.VALUE_UNIT
        self._tiles = tiles.tiles_for(self._keys, q.get_device())
        self._strides = [stride // unit for each in (q, k, v) for stride in each.stride()[:3]]
        self._sizes = seq, value_heads, value_heads // heads
        self._constants = unit, key_dim, self._keys, value_dim, self._padded

        self._spans = q.new_empty((self._slots, 3), dtype=torch.int64)
        self._factors = q.new_empty((self._places, FACTORS.value, _CHUNK), dtype=torch.float32)
        self._matrices = q.new_empty((self._places, _CHUNK, _CHUNK)), q.new_empty((self._places, _CHUNK, _CHUNK))
        prepare_chunks.launch(
            self._places, tiles.PREPARE_WARPS, q, k, g, beta, edges, self._spans, self._factors, *self._matrices,
            *self._strides[:6], sequences, *self._sizes, int(options.normalize), options.scale, *self._constants[:3],
        )  # fmt: skip

    def _scan(
        self, kernel: Kernel, tile: tiles.Tile, values: Tensor, first: Tensor | None, wants_last: bool, *results: Any
    ) -> Tensor | None:
        """Walks from the state `first`, or from zeros. Flags say which states there are, so one kernel serves all."""
        last = values.new_empty(self._state_shape, dtype=torch.float32) if wants_last else None
        ends = [self._factors if each is None else dense(each.float()) for each in (first, last)]
        sequences, value_heads, *_ = self._state_shape
        kernel.launch(
            sequences * value_heads * self._padded // tile.values, tile.warps,
            self._q, self._k, values, self._edges, self._factors, *self._matrices, *ends, *results,
            int(first is not None), int(wants_last), *self._strides[: 9 if kernel is scan_forward else 6],
            *self._sizes, *self._constants, tile.values, tile.stages,
        )  # fmt: skip
        return last

    def _by_feature(self, width: int) -> Tensor:
        return self._v.new_empty((self._places, self._padded, width))

    def forward(self, initial: Tensor | None) -> Any:
        v, wants_final = self._v, self._options.output_final_state
        out = v.new_empty(v.shape)
        final = self._scan(scan_forward, self._tiles.forward, v, initial, wants_final, out, None, None)
        return (out, final) if wants_final else out

    def backward(
        self, initial: Tensor | None, dout: Tensor, dfinal: Tensor | None, needs: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        """`needs` and the result are for q, k, v, g, beta and the initial state."""
        q, k, v, (scale, normalize, _) = self._q, self._k, self._v, self._options
        dv, dstates = v.new_empty(v.shape), self._by_feature(self._keys)
        dinitial = self._scan(scan_reverse, self._tiles.reverse, dout, dfinal, needs[5], dv, dstates)
        if not any(needs[:2] + needs[3:5]):
            return None, None, dv, None, None, dinitial

        states, errors = self._by_feature(self._keys), self._by_feature(_CHUNK)
        self._scan(scan_forward, self._tiles.replay, v, initial, False, None, states, errors)
        dq, dk = q.new_empty(q.shape), k.new_empty(k.shape)
        dg, dbeta = (v.new_empty(v.shape[:3], dtype=torch.float32) for _ in range(2))
        shared = q, k, dv, self._spans, self._factors, errors, states, *self._matrices, dg, dbeta
        (seq, _, group), heads, (*_, queries, keys) = self._sizes, q.shape[2], self._tiles
        for member in range(group):
            sizes = *self._strides[:6], seq, heads, group, member, int(normalize)
            query_gradient.launch(
                self._slots * heads, queries.warps, *shared, dout, dq,
                *sizes, scale, *self._constants, queries.values, queries.stages,
            )  # fmt: skip
            key_gradient.launch(
                self._slots * heads,
                keys.warps,
                *shared,
                dstates,
                dk,
                *sizes,
                *self._constants,
                keys.values,
                keys.stages,
            )
        return dq, dk, dv, dg, dbeta, dinitial


class _GatedDeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, initial, edges, ctx.options = arguments
        ctx.save_for_backward(*inputs, initial, edges)
        ctx.set_materialize_grads(False)
        q, k, v, g, beta = inputs
        return _Chunks(q, k, v, g, beta, edges, ctx.options).forward(initial)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        q, k, v, g, beta, initial, edges = ctx.saved_tensors
        dout = v.new_zeros(v.shape) if dout is None else dense(dout)
        chunks = _Chunks(q, k, v, g, beta, edges, ctx.options)
        if dfinal is None or v.dtype != torch.float16:
            return *chunks.backward(initial, dout, dfinal, ctx.needs_input_grad), None, None
        # The state's gradient comes in float32, and must fit float16 to be multiplied.
        excess = (dfinal.abs().amax() / _LARGEST_HALF_GRADIENT).clamp(min=1).log2().ceil().exp2()
        shrunk = chunks.backward(initial, (dout.float() / excess).half(), dfinal / excess, ctx.needs_input_grad)
        return *(each if each is None else each.float() * excess for each in shrunk), None, None


def _step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial: Tensor | None, options: _Options) -> Any:
    (batch, _, heads, key_dim), (*_, value_heads, value_dim) = q.shape, v.shape
    (scale, normalize, wants_final), (values, warps, _) = options, tiles.STEP
    out = v.new_empty(v.shape)
    final = v.new_empty((batch, value_heads, key_dim, value_dim), dtype=torch.float32) if wants_final else None
    step_once.launch(
        batch * value_heads * -(-value_dim // values), warps,
        q, k, v, g, beta, None if initial is None else dense(initial), final, out,
        *q.stride()[::2], *k.stride()[::2], *v.stride()[::2], value_heads, value_heads // heads, scale,
        normalize, key_dim, _key_block(key_dim), value_dim, values,
    )  # fmt: skip
    return (out, final) if wants_final else out


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    softmax_scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    normalize_qk: bool,
) -> Any:
    trains = needs_grad(q, k, v, g, beta, initial_state)
    # A lone token's gradient of beta is one sum whose terms cancel, and the chunks round those terms to half precision.
    if q.numel() == 0 or v.numel() == 0 or (trains and q.shape[1] == 1):
        others = softmax_scale, initial_state, output_final_state, cu_seqlens, normalize_qk
        return KERNELS["gated_delta_rule"].reference(q, k, v, g, beta, *others)
    options = _Options(float(scale_for(softmax_scale, q)), bool(normalize_qk), output_final_state)
    unit = _stride_unit(k, v)
    inputs = _readable(q, unit), _readable(k, unit), _readable(v, unit), dense(g), dense(beta)
    edges = None if cu_seqlens is None else dense(cu_seqlens.int())
    if trains:
        return _GatedDeltaRule.apply(*inputs, initial_state, edges, options)
    if q.shape[1] == 1 and edges is None:
        return _step(*inputs, initial_state, options)
    return _Chunks(*inputs, edges, options).forward(initial_state)
