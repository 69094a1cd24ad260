"""Liger's losses between distributions, and its policy loss. None has a gradient for the other side."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from liger_kernel.ops.backends._triton.jsd import jsd_loss_and_grad_triton
from liger_kernel.ops.fused_linear_jsd import fused_linear_jsd_forward
from liger_kernel.ops.grpo_loss import GrpoLossFunction
from liger_kernel.ops.kl_div import LigerKLDivLossFunction
from liger_kernel.ops.tvd import tv_distance_forward_triton
from torch import Tensor

from popcorn.backends.liger.loss import _scaled
from popcorn.kernels._adapting import first_order, library_call, needs_grad, product_dtype, refuse_second_order

_NO_LABELS = {"shift_labels": None, "ignore_index": -100}


class _WithGradients(torch.autograd.Function):
    """For a kernel that gives the gradients of `inputs` beside its loss. Liger's own backwards wait for the GPU,
    and one scales what it saved in place.
    """

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Sequence[Tensor]], *inputs: Tensor) -> Tensor:
        loss, *gradients = compute()
        ctx.save_for_backward(*gradients)
        ctx.dtypes = [tensor.dtype for tensor in inputs]
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        parts = zip(ctx.saved_tensors, ctx.dtypes, ctx.needs_input_grad[1:], strict=True)
        return None, *(_scaled(g, torch.atleast_1d(upstream), dtype) if needed else None for g, dtype, needed in parts)


@library_call
def kl_div(x: Tensor, target: Tensor, reduction: str, log_target: bool, eps: float) -> Any:
    return first_order(LigerKLDivLossFunction.apply(x, target, reduction, log_target, float(eps)))


@library_call
def tvd(p: Tensor, q: Tensor, reduction: str) -> Any:
    def compute() -> Any:
        # The gradient of a mean would underflow in float16 before a scaled loss could lift it.
        inner = "none" if reduction == "none" else "sum"
        return tv_distance_forward_triton(
            p.contiguous(), q.contiguous(), reduction=inner, has_label=False, **_NO_LABELS
        )

    loss = _WithGradients.apply(compute, p)
    return loss if reduction in ("sum", "none") else loss / (p.numel() if reduction == "mean" else len(p))


@library_call
def jsd(log_p: Tensor, log_q: Tensor, beta: float) -> Any:
    def compute() -> tuple[Tensor, Tensor]:
        # Liger writes the gradient over this copy. It is as small as a probability, which float16 cannot hold.
        dtype = torch.float32 if log_p.dtype == torch.float16 else log_p.dtype
        scratch = log_p.to(dtype, copy=True, memory_format=torch.contiguous_format)
        losses, gradient = jsd_loss_and_grad_triton(
            scratch, log_q.contiguous(), beta=float(beta), n_non_ignore=len(log_p), **_NO_LABELS
        )
        return losses.sum(), gradient

    return _WithGradients.apply(compute, log_p)


def _operands(x: Tensor, weight: Tensor) -> list[Tensor]:
    return [tensor.detach().to(product_dtype(x, weight)).contiguous() for tensor in (x, weight)]


@library_call
def linear_jsd(
    student: Tensor, teacher: Tensor, student_weight: Tensor, teacher_weight: Tensor, beta: float, temperature: float
) -> Any:
    (x, weight), teachers = _operands(student, student_weight), _operands(teacher, teacher_weight)
    # Liger reads this flag to decide whether to sum the weight's gradient.
    weight.requires_grad_(needs_grad(student_weight))

    def compute() -> Any:
        options = {"jsd_beta": float(beta), "temperature": float(temperature), "has_label": False, **_NO_LABELS}
        with torch.autocast(x.device.type, enabled=False):
            return fused_linear_jsd_forward(x, weight, *teachers, accum_dtype=torch.float32, **options)

    return _WithGradients.apply(compute, student, student_weight)


@library_call
def grpo_offpolicy(
    logits: Tensor,
    old_logp: Tensor,
    ref_logp: Tensor,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None,
    temperature: float,
    beta: float,
    eps_low: float,
    eps_high: float,
) -> Any:
    tensors = (logits, old_logp, ref_logp, completion_ids, advantages, completion_mask)
    in_place, loss_type, longest, reduce = False, "grpo", None, False
    loss, kl, clipped = GrpoLossFunction.apply(
        *(None if tensor is None else tensor.contiguous() for tensor in tensors),
        *map(float, (temperature, beta, eps_low, eps_high)),
        *(in_place, loss_type, longest, reduce),
    )
    return first_order(loss), None if kl is None else kl.detach(), clipped.detach()
