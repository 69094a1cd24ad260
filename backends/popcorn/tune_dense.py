"""The searches for the tiles in `configs.py`: norms, gates, rotary embeddings, losses and attention."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tune_search import Search, Work, values

from popcorn.backends.popcorn import configs, flash, glu, linear_loss, loss, norm, rotary, softmax
from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.rows import covering_block

NORM_TABLES = ("NORM_FORWARD", "FUSED_NORM_FORWARD", "NORM_BACKWARD", "FUSED_NORM_BACKWARD")
# The width at which a table's entry is tuned, where that is not its key.
MODEL_WIDTHS = {1024: 768, 3072: 2880, 6144: 5120, 32768: 32000}
VOCABULARIES = (32000, 50257, 128256, 262144)


class _Context:
    """Stands in for autograd's, so that a backward is timed with no engine around it."""

    needs_input_grad: tuple[bool, ...] = (True,) * 4

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors


def _backward(function: Any, passes: int, x: Tensor, *rest: Any) -> Work:
    context = _Context()
    upstream = torch.randn_like(function.forward(context, x, *rest))
    return lambda: function.backward(context, upstream), passes * x.nbytes


def _row_work(table: str, width: int, elements: int) -> list[Work]:
    x, other, weight = values(elements // width, width), values(elements // width, width), values(width)
    if table == "NORM_FORWARD":
        return [
            (lambda: norm.rms_norm(x, weight, None, 1e-6), 2 * x.nbytes),
            (lambda: norm.layer_norm(x, weight, weight, 1e-6), 2 * x.nbytes),
        ]
    if table == "FUSED_NORM_FORWARD":
        return [
            (lambda: norm.add_rms_norm(x, other, weight, 1e-6, 0.0), 4 * x.nbytes),
            (lambda: norm.rms_norm_gated(x, other, weight, None, "swish", 1e-6), 3 * x.nbytes),
        ]
    if table == "SOFTMAX":
        return [(lambda: softmax.softmax(x), 2 * x.nbytes)]
    if table == "SOFTMAX_BACKWARD":
        return [_backward(softmax._Softmax, 3, x)]
    stats, dy = torch.ones(2 * len(x), device="cuda"), torch.randn_like(x)

    def backward(mode: int, second: Tensor | None, passes: int) -> Work:
        needed = (True, mode > norm.ADDED, True, mode == norm.CENTRED)
        return lambda: norm._backward(dy, second, (x, weight, weight, stats), 0.0, mode, needed), passes * x.nbytes

    if table == "FUSED_NORM_BACKWARD":
        return [backward(norm.ADDED, other, 4), backward(norm.GATED["swish"], other, 5)]
    return [backward(norm.RMS, None, 3), backward(norm.CENTRED, None, 3)]


def _row_tiles(block: int, persistent: bool) -> list[Tile]:
    shapes = itertools.product(
        (2, 4, 8, 16, 32), (16, 32, 64) if block > 4096 else (16, 32) if block > 512 else (8, 16)
    )
    tiles = [Tile(block, 32 * warps * each // block, warps) for warps, each in shapes if block <= 32 * warps * each]
    tiles = [tile for tile in tiles if tile.rows * block <= max(block, 8192)]
    if not persistent:
        return tiles
    depths = itertools.product((tile for tile in tiles if 4 <= tile.warps <= 16), (3, 4), (1, 2, 3, 4))
    return [tile._replace(stages=stages, per_sm=per_sm) for tile, stages, per_sm in depths if tile.warps * per_sm <= 32]


def _row_searches() -> Iterator[Search]:
    for table in (*NORM_TABLES, "SOFTMAX", "SOFTMAX_BACKWARD"):
        for key in getattr(configs, table):
            work = functools.partial(_row_work, table, MODEL_WIDTHS.get(key, key))
            yield Search(configs, table, key, _row_tiles(covering_block(key), table.endswith("NORM_BACKWARD")), work)


def _gate_work(table: str, elements: int) -> list[Work]:
    a, b = values(2 * elements), values(2 * elements)
    if table == "GLU_BACKWARD":
        return [_backward(glu._Gate, 5, a, b, gelu) for gelu in (False, True)]
    return [(lambda: glu.swiglu(a, b), 3 * a.nbytes), (lambda: glu.geglu(a, b), 3 * a.nbytes)]


def _rotary_work(elements: int) -> list[Work]:
    seq = elements // 2**14
    q, k, table = values(4, 32, seq, 128), values(4, 8, seq, 128), values(1, seq, 128)
    x, halves = values(4, seq, 32, 128), values(seq, 64)
    token_major = (x.transpose(1, 2), values(4, seq, 8, 128).transpose(1, 2))
    return [
        (lambda: rotary.rope(q, k, table, table), 2 * (q.nbytes + k.nbytes)),
        (lambda: rotary.rope(*token_major, table, table), 2 * (q.nbytes + k.nbytes)),
        (lambda: rotary.rotary_embedding(x, halves, halves, False), 2 * x.nbytes),
        (lambda: rotary.rotary_embedding(x, halves, halves, True), 2 * x.nbytes),
    ]


def _loss_work(table: str, vocab: int, elements: int) -> Work:
    rows = max(configs.LOSS_FEW_ROWS, (4 if table == "LOSS_IN_PLACE" else 8) * elements // vocab)
    labels = torch.randint(vocab, (rows,), device="cuda")
    scoring = loss.Scoring.of(0.0, None)
    if table == "LOSS_IN_PLACE":
        setting = linear_loss._Setting(-100, True, scoring, torch.bfloat16)
        sweep = linear_loss._Pass(values(rows, 8), values(vocab, 8), labels, None, setting, (True,) * 3)
        chunk, factor = sweep.chunks[0], torch.ones((), device="cuda")
        return lambda: sweep._replace_by_gradient(sweep.buffer, chunk, factor), 2 * sweep.buffer.normal_().nbytes
    logits = values(rows, vocab)
    if table == "LOSS_BACKWARD":
        return _backward(loss._Loss, 2, logits, labels, None, loss._Setting(-100, None, "mean", scoring))
    return lambda: loss.cross_entropy(logits, labels, -100, 0.0, "mean", None), logits.nbytes


def _attention_work(width: int, part: str, elements: int) -> list[Work]:
    """Chats, long rows, and long rows under a window. The time of a gradient's kernel includes the other's."""
    heads, tokens = (4, 1) if width == 256 else (32, 8), min(elements // 2**10, 2**13)
    q, k, v = (values(tokens, count, width) for count in (heads[0], heads[1], heads[1]))
    chats = itertools.accumulate(itertools.cycle((400, 150, 900, 310, 620, 80, 1500, 480)), initial=0)
    chat_edges, row_edges = list(itertools.takewhile(tokens.__gt__, chats)), range(0, tokens, 4096)

    def work(starts: Any, window: int | None) -> Work:
        rest = None, torch.tensor([*starts, tokens], device="cuda").int(), flash._Options(True, None, window, None)
        if part == "forward":
            return lambda: flash._forward(q, k, v, *rest), 2 * (q.nbytes + k.nbytes)
        context = _Context()
        context.needs_input_grad = (True, part == "keys", part == "keys", False)
        upstream = torch.randn_like(flash._Attention.forward(context, q, k, v, *rest))
        return lambda: flash._Attention.backward(context, upstream), 4 * (q.nbytes + k.nbytes)

    return [work(chat_edges, None), work(row_edges, None), work(row_edges, 512)]


def _attention_searches() -> Iterator[Search]:
    for width, part in itertools.product(configs.ATTENTION, ("forward", "queries", "keys")):
        shapes = [(64, 4), (128, 8), *[(128, 4)] * (width == 64), *[(64, 8)] * (width == 256 and part == "keys")]
        options = itertools.product((32, 64, 128)[: 2 if width == 256 else 3], shapes, (2, 3))
        tiles = {Tile(step, *shape, stages) for step, shape, stages in options}
        tiles.add(getattr(configs.ATTENTION[width], part))
        yield Search(configs, "ATTENTION", width, sorted(tiles), functools.partial(_attention_work, width, part), part)


def searches() -> list[Search]:
    def flat(blocks: tuple[int, ...]) -> list[Tile]:
        return [Tile(block, 1, w) for block in blocks for w in (2, 4, 8, 16, 32) if 8 <= block // (32 * w) <= 32]

    def gates(table: str) -> Search:
        return Search(configs, table, None, flat((1024, 2048, 4096)), lambda count: _gate_work(table, count))

    def losses(table: str) -> Search:
        tiles = flat((2048, 4096, 8192, 16384, 32768))
        return Search(
            configs, table, None, tiles, lambda count: [_loss_work(table, size, count) for size in VOCABULARIES]
        )

    every = [*_row_searches(), gates("GLU_FORWARD"), gates("GLU_BACKWARD")]
    every += [
        Search(configs, "ROTARY", None, [Tile(256, 1, 1), Tile(512, 1, 1), *flat((512, 1024, 2048))], _rotary_work)
    ]
    sums = [Tile(block, rows, warps) for block in (16, 32, 64) for rows in (64, 128, 256) for warps in (4, 8)]
    every += [Search(configs, "PARTIAL_SUMS", None, sums, functools.partial(_row_work, "NORM_BACKWARD", 768))]
    every += [losses(table) for table in ("LOSS_FORWARD", "LOSS_BACKWARD", "LOSS_IN_PLACE")]
    every += _attention_searches()
    return every
