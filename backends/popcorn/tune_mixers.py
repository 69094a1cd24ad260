"""The searches for the tiles of the experts, the delta rule, the convolution and the scan."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tune_search import ELEMENTS, Search, Work, values

from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.delta import rule
from popcorn.backends.popcorn.delta import tiles as delta
from popcorn.backends.popcorn.routed import mixture
from popcorn.backends.popcorn.routed import tiles as routed
from popcorn.backends.popcorn.state_space import convolution, scan
from popcorn.backends.popcorn.state_space import tiles as state_space


def _training(function: Callable[..., Tensor], *arguments: Any) -> Work:
    """A forward and its backward, which read each input twice and write its gradient."""
    leaves = [each.requires_grad_() for each in arguments if isinstance(each, Tensor) and each.is_floating_point()]
    upstream = torch.randn_like(function(*arguments))

    @torch.enable_grad()
    def call() -> tuple[Tensor, ...]:
        result = function(*arguments)
        return result, *torch.autograd.grad(result, leaves, upstream)

    return call, 3 * sum(leaf.nbytes for leaf in leaves) + 2 * upstream.nbytes


def _delta_work(elements: int) -> list[Work]:
    def work(batch: int) -> Work:
        q, k, v = values(3, batch, elements // 2**14, 16, 128)
        g, beta = values(2, *q.shape[:3])
        options = None, None, False, None, True
        return _training(rule.gated_delta_rule, q, k, v, F.logsigmoid(g.float()) / 16, beta.sigmoid(), *options)

    return [work(4), work(2)]


def _experts_work(elements: int) -> list[Work]:
    """A layer of Qwen3-30B-A3B, and one of gpt-oss-20b."""

    def routed_tokens(tokens: int, experts: int, top_k: int, hidden: int) -> tuple[Tensor, ...]:
        shares, choices = values(tokens * elements // ELEMENTS, experts).softmax(1).topk(top_k)
        return values(len(shares), hidden), choices, shares

    many, few = (max(8, count * elements // ELEMENTS) for count in (128, 32))
    qwen = values(many, 1536, 2048) / 45, values(many, 2048, 768) / 28, None, None
    oss = (values(few, 2880, 5760) / 54).mT, (values(few, 2880, 2880) / 54).mT, values(few, 5760), values(few, 2880)
    return [
        _training(mixture.experts, *routed_tokens(8192, many, 8, 2048), *qwen, "swiglu", False, 1.0, 0.0, None, False),
        _training(mixture.experts, *routed_tokens(4096, few, 4, 2880), *oss, "swiglu", True, 1.702, 1.0, 7.0, False),
    ]


def _convolution_work(elements: int) -> list[Work]:
    x, weight = values(2, elements // 2**14, 6144), values(6144, 4)
    return [_training(convolution.causal_conv1d, x, weight, None, "silu", None, False, None)]


def _scan_work(elements: int) -> list[Work]:
    def work(groups: int) -> Work:
        x, (b, c) = values(2, elements // 2**14, 64, 64), values(2, 2, elements // 2**14, groups, 128)
        dt, (a, d) = F.softplus(values(*x.shape[:3]).float() - 3), values(2, 64).float()
        return _training(scan.mamba2_scan, x, dt, -a.exp(), b, c, d, None, False, None)

    return [work(1), work(8)]


def searches() -> Iterator[Search]:
    def delta_tiles(*options: tuple[int, ...]) -> list[delta.Tile]:
        return list(itertools.starmap(delta.Tile, itertools.product(*options)))

    yield Search(delta, "PREPARE_WARPS", None, [4, 8], _delta_work)
    for part in delta.Tiles._fields:
        walks = [*delta_tiles((64,), (4,), (3, 2, 4)), *delta_tiles((32, 16), (4,), (3,)), delta.Tile(64, 8, 3)]
        tiles = delta_tiles((64, 32), (4, 8), (1, 2)) if part in ("queries", "keys") else walks
        yield Search(delta, "TILES", 128, tiles, _delta_work, part)

    shapes = [(256, 64, 8, 4), (256, 64, 8, 3), (128, 64, 8, 3), (128, 64, 4, 3), (128, 64, 4, 5), (128, 128, 8, 3)]
    for part in routed.Tiles._fields:
        products = [routed.Tile(128, *shape) for shape in shapes]
        products += [routed.Tile(256, 128, 64, 8, 5), routed.Tile(128, 256, 64, 8, 5)] * (part == "outer")
        yield Search(routed, "ROOMY", None, products, _experts_work, part)

    spans = [(512, 32, 4), (256, 32, 2), (256, 64, 2), (256, 64, 4), (256, 128, 2), (256, 128, 4), (1024, 32, 4)]
    for table, ahead in (("CONVOLUTION_FORWARD", 8), ("CONVOLUTION_BACKWARD", 4)):
        yield Search(state_space, table, None, [Tile(*span, ahead) for span in spans], _convolution_work)

    blocks = [Tile(block, 1, warps, stages) for block, warps in ((64, 4), (64, 8), (32, 4)) for stages in (2, 3)]
    for part in state_space.ScanTiles._fields[1:]:
        yield Search(state_space, "SCAN", None, blocks, _scan_work, part)
