"""FLA's losses."""

from typing import Any

import torch
from torch import Tensor

from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_kl_div import fused_kl_div_loss
from fla.modules.fused_linear_cross_entropy.ops import fused_linear_cross_entropy_bwd, fused_linear_cross_entropy_fwd
from fla.modules.grpo import fused_grpo_loss
from popcorn.kernels._adapting import first_order, library_call, private_copy, product_dtype, refuse_second_order


class _SummedHeadLoss(torch.autograd.Function):
    """FLA's backward scales the saved gradients in place, so each backward gets copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: Any) -> Any:
        with torch.autocast(x.device.type, enabled=False):
            # A mean taken inside would underflow in float16.
            loss, *gradients = fused_linear_cross_entropy_fwd(x, labels, weight, bias, reduction="sum", **options)
        ctx.save_for_backward(*gradients)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        copies = (None if gradient is None else private_copy(gradient) for gradient in ctx.saved_tensors)
        return *fused_linear_cross_entropy_bwd(upstream, *copies), None, None


def _options(ignore_index: int, label_smoothing: float, softcap: float | None) -> dict[str, Any]:
    cap = None if softcap is None else float(softcap)
    return {"ignore_index": ignore_index, "label_smoothing": float(label_smoothing), "logit_softcapping": cap}


def _reduced(total: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """As in torch, the mean over no labels is NaN, with zero gradient."""
    if reduction == "sum":
        return total
    count = (labels != ignore_index).sum()
    return (total / count.clamp_min(1)).where(count > 0, torch.nan)


@library_call
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, label_smoothing: float, reduction: str, softcap: float | None
) -> Any:
    options = _options(ignore_index, label_smoothing, softcap)
    losses = first_order(cross_entropy_loss(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)[0])
    return losses.view(labels.shape) if reduction == "none" else _reduced(losses.sum(), labels, ignore_index, reduction)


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
    dtype = product_dtype(x, weight)
    head = (
        None if each is None else each.to(dtype).contiguous() for each in (x.reshape(-1, x.shape[-1]), weight, bias)
    )
    options = _options(ignore_index, label_smoothing, softcap)
    total = _SummedHeadLoss.apply(*head, labels.reshape(-1).contiguous(), options)
    return _reduced(total, labels, ignore_index, reduction)


@library_call
def linear_kl_div(x: Tensor, target_x: Tensor, weight: Tensor, target_weight: Tensor, reduction: str) -> Any:
    own, target = product_dtype(x, x), product_dtype(target_x, target_x)
    with torch.autocast(x.device.type, enabled=False):
        loss = fused_kl_div_loss(
            x.to(own), target_x.detach().to(target), weight.to(own), target_weight.detach().to(target), reduction
        )
    return first_order(loss)


@library_call
def grpo(
    logits: Tensor, ref_logp: Tensor, input_ids: Tensor, advantages: Tensor, beta: float, completion_mask: Tensor | None
) -> Any:
    """The small tensors get one dtype each, since any other would tune FLA's 48 configurations again."""
    kept = None if completion_mask is None else (completion_mask != 0).int()
    loss = fused_grpo_loss(logits, ref_logp.float(), input_ids.long(), advantages.float(), float(beta), kept)
    return first_order(loss)
