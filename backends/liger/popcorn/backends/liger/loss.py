"""Liger's losses. Each is asked for a sum and divided here: a mean taken inside would underflow in float16."""

from typing import Any

import torch
from liger_kernel.ops.cross_entropy import cross_entropy_forward
from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward
from liger_kernel.ops.grpo_loss import fused_selective_log_softmax
from torch import Tensor

from popcorn.kernels._adapting import library_call, needs_grad, private_copy, product_dtype, refuse_second_order


def _mean(total: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """NaN over no labels, as in torch, but with a finite gradient."""
    count = (labels != ignore_index).sum()
    return total / count.clamp_min(1) + torch.where(count > 0, 0.0, torch.nan)


def _scaled(gradient: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
    """Out of place, so that a second backward starts from the same values, and in float32 on the way."""
    return torch.mul(gradient, upstream, out=torch.empty_like(gradient, dtype=dtype))


class _TokenLosses(torch.autograd.Function):
    """Liger writes the gradient over logits that require one, so it gets a copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, training: bool, options: dict[str, Any]) -> Any:
        scratch = private_copy(logits).requires_grad_() if training else logits.detach().contiguous()
        losses, *_, gradient = cross_entropy_forward(
            scratch, labels, None, lse_square_scale=0.0, return_z_loss=False, loss_dtype=torch.float32, **options
        )
        ctx.save_for_backward(gradient.detach())
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (gradient,) = ctx.saved_tensors
        return _scaled(gradient, upstream[:, None], gradient.dtype), None, None, None


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        training: bool,
        options: dict[str, Any],
    ) -> Any:
        dtype = product_dtype(x, weight)
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
        with torch.autocast(x.device.type, enabled=False):
            loss, *_, dx, dweight, dbias = fused_linear_cross_entropy_forward(
                x.to(dtype).contiguous(),
                weight.to(dtype).contiguous(),
                labels,
                bias=None if bias is None else bias.to(dtype),
                # Its chunks are many and small, so a sum in the weight's own dtype drifts.
                accum_dtype=torch.float32,
                compute_gradients=training,
                weight_requires_grad=ctx.needs_input_grad[1],
                **options,
            )
        ctx.save_for_backward(dx, dweight, dbias)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        parts = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad, strict=False)
        return (
            *(_scaled(g, upstream.view(1), dtype) if needed else None for g, dtype, needed in parts),
            None,
            None,
            None,
        )


def _options(ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None) -> dict[str, Any]:
    cap = None if softcap is None else float(softcap)
    return {
        "ignore_index": ignore_index,
        "label_smoothing": float(label_smoothing),
        "reduction": reduction,
        "softcap": cap,
    }


@library_call
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None
) -> Any:
    rows, flat_labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1).contiguous()
    options = _options(ignore_index, label_smoothing, "none", softcap)
    losses = _TokenLosses.apply(rows, flat_labels, needs_grad(logits), options)
    if reduction == "none":
        return losses.view(labels.shape)
    return losses.sum() if reduction == "sum" else _mean(losses.sum(), labels, ignore_index)


@library_call
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None,
) -> Any:
    rows, flat_labels = x.reshape(-1, x.shape[-1]), labels.reshape(-1).contiguous()
    options = _options(ignore_index, label_smoothing, "sum", softcap)
    total = _LinearLoss.apply(rows, weight, bias, flat_labels, needs_grad(x, weight, bias), options)
    return total if reduction == "sum" else _mean(total, labels, ignore_index)


@library_call
def selective_log_softmax(logits: Tensor, input_ids: Tensor, temperature: float, mask: Tensor | None) -> Any:
    kept = None if mask is None else mask.contiguous()
    return fused_selective_log_softmax(logits.contiguous(), input_ids.contiguous(), float(temperature), kept)
