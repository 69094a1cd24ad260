"""Launches the Mamba-2 scan."""

from typing import Any

import torch
from torch import Tensor

from popcorn import KERNELS
from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.rows import covering_block
from popcorn.backends.popcorn.state_space import scan_kernels, tiles
from popcorn.backends.popcorn.state_space.sequences import as_edges, count_sequences, count_tiles, readable, strides
from popcorn.kernels._adapting import dense, needs_grad, refuse_second_order


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _or(tensor: Tensor | None, unread: Tensor) -> Tensor:
    """A kernel is told which states exist, and takes any float32 tensor for the others."""
    return unread if tensor is None else tensor


class _Call:
    """What the chunked kernels share."""

    def __init__(self, x: Tensor, b: Tensor, c: Tensor, edges: Tensor | None) -> None:
        (_, self.seq, self.heads, self.head_dim), (_, _, self.groups, self.state_dim) = x.shape, b.shape
        self.inputs, self.sequences = (x, b, c, edges), count_sequences(x, edges)
        self.head_block, self.state_block = covering_block(self.head_dim), covering_block(self.state_dim)
        self.tiles = tiles.scan_tiles(self.head_block, self.state_block, x.dtype is torch.bfloat16)
        self.chunks = count_tiles(x, edges, self.tiles.chunk)
        self._scalars = (
            *strides(x), *strides(b), *strides(c), self.sequences, self.seq, self.heads, self.groups,
            self.head_dim, self.state_dim, self.tiles.chunk, tiles.float32_products(x.get_device()),
        )  # fmt: skip

    def decays(self, dt: Tensor, a: Tensor) -> Tensor:
        chunk, block = self.tiles.chunk, tiles.DECAY_HEADS
        decays, programs = _floats(dt, self.chunks, self.heads, 2, chunk), self.chunks * -(-self.heads // block)
        scan_kernels.sum_decays.launch(
            programs, 4, dt, a, self.inputs[3], decays, self.sequences, self.seq, self.heads, chunk, block
        )
        return decays

    def forward(self, *own: Any) -> None:
        """`own` are the kernel's other arguments, up to the strides of `x`."""
        tile = self.tiles.forward
        block = min(tile.block, self.head_block)
        programs = self.sequences * self.heads * -(-self.head_dim // block)
        scan_kernels.scan_forward.launch(
            programs, tile.warps, *self.inputs, *own, *self._scalars, block, self.state_block, tile.stages
        )

    def state_blocks(self, tile: Tile) -> int:
        return -(-self.state_dim // tile.block)

    def backward(self, kernel: Kernel, tile: Tile, programs: int, *own: Any) -> None:
        block = min(tile.block, self.state_block)
        kernel.launch(programs, tile.warps, *self.inputs, *own, *self._scalars, self.head_block, block, tile.stages)


def _results(x: Tensor, b: Tensor, edges: Tensor | None, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
    final = _floats(x, count_sequences(x, edges), *x.shape[2:], b.shape[3]) if output_final_state else None
    return x.new_empty(x.shape), final


def _forward(output_final_state: bool, *inputs: Any) -> tuple[Any, Tensor]:
    """The results, and the decays."""
    x, dt, a, b, c, d, initial, edges = inputs
    call, (y, final) = _Call(x, b, c, edges), _results(x, b, edges, output_final_state)
    decays = call.decays(dt, a)
    call.forward(decays, d, _or(initial, a), y, _or(final, a), int(initial is not None), int(output_final_state))
    return (y, final) if output_final_state else y, decays


def _step(output_final_state: bool, *inputs: Any) -> Any:
    x, dt, a, b, c, d, initial, _ = inputs
    (batch, _, heads, head_dim), (_, _, groups, state_dim), tile = x.shape, b.shape, tiles.STEP
    y, final = _results(x, b, None, output_final_state)
    scan_kernels.scan_step.launch(
        batch * heads * -(-head_dim // tile.block), tile.warps, x, b, c, dt, a, d, _or(initial, a), y, _or(final, a),
        int(initial is not None), int(output_final_state), strides(x)[0], strides(b)[0], strides(c)[0], heads, groups,
        head_dim, state_dim, tile.block, covering_block(state_dim),
    )  # fmt: skip
    return (y, final) if output_final_state else y


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output_final_state: bool, *inputs: Any) -> Any:
        results, decays = _forward(output_final_state, *inputs)
        x, _, *others = inputs
        ctx.save_for_backward(x, decays, *others)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        x, decays, a, b, c, d, initial, edges = ctx.saved_tensors
        _, x_trains, dt_trains, a_trains, b_trains, c_trains, d_trains, _, _ = ctx.needs_input_grad
        call, dy, dfinal = _Call(x, b, c, edges), readable(dy), None if dfinal is None else dense(dfinal)
        kept = x.dtype if x.dtype is torch.bfloat16 else torch.float32
        states = x.new_empty(call.chunks, call.heads, 2, call.state_dim, call.head_dim, dtype=kept)
        dinitial = None if initial is None else torch.empty_like(initial)
        call.backward(
            scan_kernels.chunk_states, call.tiles.states,
            2 * call.sequences * call.heads * call.state_blocks(call.tiles.states),
            decays, dy, _or(initial, a), _or(dfinal, a), states, _or(dinitial, a),
            int(initial is not None), int(dfinal is not None), *strides(dy),
        )  # fmt: skip
        dx = ddt = da = db = dc = dd = None
        if x_trains or dt_trains or a_trains or d_trains:
            dx, ddt, partials = x.new_empty(x.shape), _floats(x, *x.shape[:3]), _floats(x, call.chunks, call.heads, 2)
            own = decays, dy, states, a, d, dx, ddt, partials, *strides(dy)
            call.backward(scan_kernels.head_gradients, call.tiles.heads, call.chunks * call.heads, *own)
            da, dd = partials.permute(2, 1, 0).sum(2) if a_trains or d_trains else (None, None)
        if b_trains or c_trains:
            db, dc, tile = b.new_empty(b.shape), c.new_empty(c.shape), call.tiles.groups
            programs = call.chunks * call.groups * call.state_blocks(tile)
            call.backward(scan_kernels.group_gradients, tile, programs, decays, dy, states, db, dc, *strides(dy))
        return None, dx, ddt, da, db, dc, dd, dinitial, None


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> Any:
    if x.numel() == 0:
        return KERNELS["mamba2_scan"].reference(x, dt, A, B, C, D, initial_state, output_final_state, cu_seqlens)
    a = dense(A.float())
    d = torch.zeros_like(a) if D is None else dense(D.float())
    initial = None if initial_state is None else dense(initial_state.float())
    inputs = readable(x), dense(dt.float()), a, readable(B), readable(C), d, initial, as_edges(cu_seqlens)
    if needs_grad(*inputs):
        return _Scan.apply(output_final_state, *inputs)
    if x.shape[1] == 1 and cu_seqlens is None:
        return _step(output_final_state, *inputs)
    return _forward(output_final_state, *inputs)[0]
