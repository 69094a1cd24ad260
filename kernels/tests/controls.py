"""Correct implementations that round differently from their reference."""

import torch
from impostors import head, layer_norm_with, loss, rope

CORRECT = {}


def correct(op):
    return lambda function: CORRECT.setdefault(function.__name__, (op, function))[1]


@correct("rms_norm")
def rounds_before_the_weight_like_llama(x, weight, bias, eps):
    wide = x.float()
    y = weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return (y if bias is None else y + bias).to(x.dtype)


@correct("rms_norm")
def divides_by_a_float64_root(x, weight, bias, eps):
    y = x.double() / (x.double().square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()
    return (y if bias is None else y + bias).to(x.dtype)


@correct("add_rms_norm")
def normalises_the_unrounded_sum(x, residual, weight, eps, offset):
    total, dtype = x.float() + residual.float(), torch.result_type(x, residual)
    y = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps) * (weight.float() + offset)
    return y.to(dtype), total.to(dtype)


@correct("layer_norm")
def takes_the_variance_in_two_passes(x, weight, bias, eps):
    return layer_norm_with(x, weight, bias, eps, lambda wide, mean: (wide - mean).square().mean(-1, True))


@correct("swiglu")
def rounds_after_every_step(a, b):
    return a * torch.sigmoid(a) * b


@correct("geglu")
def spells_out_the_tanh(a, b):
    wide = a.float()
    gelu = 0.5 * wide * (1 + torch.tanh(0.7978845608028654 * (wide + 0.044715 * wide**3)))
    return (gelu * b.float()).to(torch.result_type(a, b))


@correct("softmax")
def goes_through_logsumexp(x):
    return (x.float() - x.float().logsumexp(-1, keepdim=True)).exp().to(x.dtype)


@correct("softmax")
def shifts_then_divides(x):
    weights = (x.float() - x.float().amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


@correct("rope")
def rotates_in_float32(q, k, cos, sin):
    new_q, new_k = rope(q.float(), k.float(), cos.float(), sin.float())
    return new_q.to(q.dtype), new_k.to(k.dtype)


@correct("cross_entropy")
def subtracts_from_logsumexp(logits, labels, ignore_index, smoothing, reduction, softcap):
    scores = logits.float() if softcap is None else softcap * torch.tanh(logits.float() / softcap)
    counted = labels != ignore_index
    chosen = scores.gather(-1, (labels * counted)[..., None].long())[..., 0]
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * scores.mean(-1)
    losses = (scores.logsumexp(-1) - chosen).where(counted, 0.0)
    return losses if reduction == "none" else losses.sum() / (counted.sum() if reduction == "mean" else 1)


@correct("linear_cross_entropy")
def keeps_its_logits_in_float32(x, weight, labels, bias, *rest):
    with torch.autocast("cpu", enabled=False):
        return head(x.float(), weight.float(), labels, bias, *rest)


@correct("linear_cross_entropy")
def adds_the_bias_after_rounding(x, weight, labels, bias, *rest):
    dtype = torch.result_type(x, weight)
    logits = x.to(dtype) @ weight.to(dtype).T
    return loss(logits if bias is None else logits + bias.to(logits.dtype), labels, *rest)
