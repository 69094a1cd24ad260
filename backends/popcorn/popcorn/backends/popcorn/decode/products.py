"""Several projections of a few rows in one launch. Reading the weights is the cost, so a program takes few of them."""

import math

import triton
import triton.language as tl
from torch import Tensor

from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.decode import tiles
from popcorn.backends.popcorn.flash_kernels import _dot
from popcorn.backends.popcorn.glu import _share
from popcorn.backends.popcorn.language import INTERPRETED, read, steps, write
from popcorn.backends.popcorn.launch import Kernel
from popcorn.backends.popcorn.rows import covering_block


@triton.jit
def _place(count: tl.int64, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile of features, and its rows. Neighbours share their weights."""
    program, first = tl.program_id(0), 0
    if ROWS > 1:
        blocks = tl.cdiv(count.to(tl.int32), ROWS)
        program, first = program // blocks, program % blocks * ROWS
    return program, (first + tl.arange(0, ROWS)).to(tl.int64)


@triton.jit
def _added(total: tl.tensor, weights: tl.tensor, x: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        total += tl.sum(weights.to(tl.float32) * x.to(tl.float32), 1)[:, None]
    else:
        total = _dot(weights, tl.trans(x), total)
    return total


@triton.jit
def _products(
    x_ptr: tl.tensor,
    one_ptr: tl.tensor,
    other_ptr: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    features: tl.tensor,
    width: tl.int64,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """With each of two weights, as [features, rows]. The second may be absent."""
    one, other = tl.zeros((FEATURES, ROWS), tl.float32), tl.zeros((FEATURES, ROWS), tl.float32)
    for at in steps(0, HIDDEN, BLOCK, num_stages=STAGES):
        columns = at + tl.arange(0, BLOCK)[None, :]
        inside = (columns < HIDDEN) | (HIDDEN % BLOCK == 0)
        places, real = features[:, None].to(tl.int64) * HIDDEN + columns, (features[:, None] < width) & inside
        x = tl.load(x_ptr + rows[:, None] * HIDDEN + columns, (rows[:, None] < count) & inside, 0.0)
        weights = tl.load(one_ptr + places, real, 0.0)
        if other_ptr is not None:
            other = _added(other, tl.load(other_ptr + places, real, 0.0), x, ROWS)
        one = _added(one, weights, x, ROWS)
    return one, other


@triton.jit
def _finish(
    y_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    features: tl.tensor,
    width: tl.int64,
) -> None:
    if bias_ptr is not None:
        y += read(bias_ptr + features, features < width)[:, None]
    write(y_ptr + rows[None, :] * width + features[:, None], y, (rows[None, :] < count) & (features[:, None] < width))


@Kernel
def project_three(
    x_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    v_weight_ptr: tl.tensor,
    q_bias_ptr: tl.tensor,
    k_bias_ptr: tl.tensor,
    v_bias_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    count: tl.int64,
    Q: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, rows = _place(count, ROWS)
    first_k: tl.constexpr = (Q + FEATURES - 1) // FEATURES
    first_v: tl.constexpr = first_k + (K + FEATURES - 1) // FEATURES
    if tile < first_k:
        weight_ptr, width, own = q_weight_ptr, Q, tile
    elif tile < first_v:
        weight_ptr, width, own = k_weight_ptr, K, tile - first_k
    else:
        weight_ptr, width, own = v_weight_ptr, V, tile - first_v
    features = own * FEATURES + tl.arange(0, FEATURES)
    y, _ = _products(x_ptr, weight_ptr, None, rows, count, features, width, HIDDEN, ROWS, FEATURES, BLOCK, STAGES)
    if tile < first_k:
        _finish(q_ptr, q_bias_ptr, y, rows, count, features, Q)
    elif tile < first_v:
        _finish(k_ptr, k_bias_ptr, y, rows, count, features, K)
    else:
        _finish(v_ptr, v_bias_ptr, y, rows, count, features, V)


@Kernel
def project_and_gate(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    y_ptr: tl.tensor,
    count: tl.int64,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, rows = _place(count, ROWS)
    features = tile * FEATURES + tl.arange(0, FEATURES)
    a, b = _products(x_ptr, gate_ptr, up_ptr, rows, count, features, WIDTH, HIDDEN, ROWS, FEATURES, BLOCK, STAGES)
    _finish(y_ptr, None, a * _share(a, GELU) * b, rows, count, features, WIDTH)


def _launch(
    kernel: Kernel, table: dict[int, Tile], x: Tensor, widths: list[int], others: list[Tensor | None], *flags: bool
) -> list[Tensor]:
    """The results, of these widths. `others` are the kernel's other inputs."""
    count, hidden = math.prod(x.shape[:-1]), x.shape[-1]
    rows = next((most for most in table if count <= most), max(table))
    _, features, warps, stages, _ = tile = table[rows]
    block = tiles.block_that_fits(tile, rows + features * (2 if kernel is project_and_gate else 1), x.get_device())
    # The interpreter pays by the program.
    features = 64 if INTERPRETED.value else features
    results = [x.new_empty((*x.shape[:-1], width)) for width in widths]
    kernel.launch(
        -(-count // rows) * sum(-(-width // features) for width in widths), warps,
        *(None if each is None else each.contiguous() for each in (x, *others)), *results,
        count, *flags, *widths, hidden, rows, features, min(block, covering_block(hidden)), stages,
    )  # fmt: skip
    return results


def decode_qkv(
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    v_bias: Tensor | None,
) -> tuple[Tensor, ...]:
    weights = q_weight, k_weight, v_weight
    return tuple(_launch(project_three, tiles.QKV, x, [*map(len, weights)], [*weights, q_bias, k_bias, v_bias]))


def decode_glu(x: Tensor, gate_weight: Tensor, up_weight: Tensor, gate: str) -> Tensor:
    return _launch(project_and_gate, tiles.GLU, x, [len(up_weight)], [gate_weight, up_weight], gate == "geglu")[0]
