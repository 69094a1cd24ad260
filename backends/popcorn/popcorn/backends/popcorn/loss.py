"""Launchers and autograd for losses over given logits. They keep two numbers a row, and never write to the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, loss_kernels
from popcorn.backends.popcorn.configs import Tile
from popcorn.backends.popcorn.rows import as_rows, covering_block, fresh_like
from popcorn.kernels._adapting import refuse_second_order


class Scoring(NamedTuple):
    """The kernels' `smoothing`, `scale`, `cap` and `CAPPED`, in their order."""

    smoothing: float
    scale: float
    cap: float
    capped: bool

    @staticmethod
    def of(smoothing: float, softcap: float | None) -> "Scoring":
        cap = 1.0 if softcap is None else float(softcap)
        return Scoring(float(smoothing), 1.0 / cap, cap, softcap is not None)


def fitted(tile: Tile, vocab: int) -> tuple[int, int]:
    """Warps and block, shrunk for a small vocabulary."""
    block = min(tile.block, max(covering_block(vocab), 1024))
    return min(tile.warps, block // 256), block


def row_losses(
    logits: Tensor,
    stride: int,
    labels: Tensor,
    mask: Tensor | None,
    losses: Tensor,
    stats: Tensor | None,
    ignored: int,
    response: int | None,
    scoring: Scoring,
) -> None:
    vocab = logits.shape[-1]
    rows = logits.numel() // (vocab or 1)
    tile = configs.LOSS_FORWARD if rows >= configs.LOSS_FEW_ROWS else configs.LOSS_FORWARD_FEW_ROWS
    warps, block = fitted(tile, vocab)
    loss_kernels.forward.launch(
        rows, configs.warps_that_fit(warps, logits.get_device()), logits, labels, mask, losses, stats,
        stride, vocab, ignored, response or 0, *scoring, scoring.smoothing != 0, response is not None, block,
    )  # fmt: skip


def reduce(labels: Tensor, losses: Tensor | None, share: Tensor | None, ignored: int, mean: bool) -> Any:
    total = None if losses is None else losses.new_empty(())
    loss_kernels.reduce.launch(1, 8, labels, losses, total, share, labels.numel(), ignored, mean, 4096)
    return total


def _aligned_rows(logits: Tensor) -> tuple[Tensor, int]:
    vocab = logits.shape[-1]
    rows, stride = as_rows(logits, vocab)
    return (rows, stride) if (stride - vocab) % 8 == 0 else (rows.contiguous(), vocab)


class _Setting(NamedTuple):
    ignored: int
    response: int | None
    reduction: str
    scoring: Scoring


def _forward(logits: Tensor, labels: Tensor, mask: Tensor | None, setting: _Setting, keep: bool) -> tuple[Any, ...]:
    ignored, response, reduction, scoring = setting
    losses = torch.empty_like(labels, dtype=torch.float32)
    stats = losses.new_empty(2 * (logits.numel() // (logits.shape[-1] or 1))) if keep else None
    row_losses(*as_rows(logits, logits.shape[-1]), labels, mask, losses, stats, ignored, response, scoring)
    if reduction == "none":
        return losses, stats, None
    share = losses.new_empty(()) if keep and reduction == "mean" else None
    return reduce(labels, losses, share, ignored, reduction == "mean"), stats, share


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, mask: Tensor | None, setting: _Setting) -> Any:
        result, stats, share = _forward(logits, labels, mask, setting, True)
        ctx.save_for_backward(logits, labels, mask, stats, share)
        ctx.setting = setting
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        logits, labels, mask, stats, share = ctx.saved_tensors
        ignored, response, reduction, scoring = ctx.setting
        gradient = fresh_like(logits)
        vocab = logits.shape[-1]
        logits, stride = _aligned_rows(logits)
        warps, block = fitted(configs.LOSS_BACKWARD, vocab)
        loss_kernels.backward.launch(
            stats.numel() // 2 * -(-vocab // block), warps, logits, labels, mask, stats, upstream.contiguous(), share,
            gradient, stride, vocab, ignored, response or 0, int(reduction == "none"), *scoring, response is not None,
            block,
        )  # fmt: skip
        return gradient, None, None, None


def _run(logits: Tensor, labels: Tensor, mask: Tensor | None, setting: _Setting) -> Any:
    if logits.requires_grad and torch.is_grad_enabled():
        return _Loss.apply(logits, labels.contiguous(), mask, setting)
    return _forward(logits, labels.contiguous(), mask, setting, False)[0]


def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None
) -> Any:
    return _run(
        logits, labels, None, _Setting(int(ignore_index), None, reduction, Scoring.of(label_smoothing, softcap))
    )


def selective_log_softmax(logits: Tensor, input_ids: Tensor, temperature: float, mask: Tensor | None) -> Any:
    setting = _Setting(0, input_ids.shape[1], "none", Scoring(0.0, 1.0 / float(temperature), 1.0, False))
    return _run(logits, input_ids, None if mask is None else mask.contiguous(), setting)
