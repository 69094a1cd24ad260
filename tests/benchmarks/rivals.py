"""Each library's own entry point for an op, called as its users call it: its defaults, and no defensive copies."""

import importlib.util

import torch
import torch.nn.functional as F


def _eager(op):
    return {
        "rms_norm": lambda x, weight, bias, eps: F.rms_norm(x, weight.shape, weight, eps),
        "layer_norm": lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
        "softmax": lambda x: torch.softmax(x, -1),
    }.get(op.name, op.reference)


def _liger(op, grad):
    from liger_kernel.ops.grpo_loss import fused_selective_log_softmax
    from liger_kernel.transformers import functional as liger

    return {
        "rms_norm": lambda x, weight, bias, eps: liger.liger_rms_norm(x, weight, eps),
        "add_rms_norm": lambda x, residual, weight, eps, offset: liger.liger_fused_add_rms_norm(
            x, residual, weight, eps
        ),
        "layer_norm": liger.liger_layer_norm,
        "swiglu": liger.liger_swiglu,
        "geglu": liger.liger_geglu,
        "rope": liger.liger_rope,
        "softmax": liger.liger_softmax,
        "cross_entropy": lambda logits, labels, *defaults: liger.liger_cross_entropy(logits, labels),
        "linear_cross_entropy": lambda x, w, labels, *defaults: liger.liger_fused_linear_cross_entropy(x, w, labels),
        "selective_log_softmax": None if grad else fused_selective_log_softmax,
    }.get(op.name)


def _quack(op):
    import quack
    from quack.rotary import apply_rotary_emb

    return {
        "rms_norm": lambda x, weight, bias, eps: quack.rmsnorm(x, weight, eps=eps),
        "add_rms_norm": lambda x, r, weight, eps, offset: quack.rmsnorm(x, weight, residual=r, eps=eps, prenorm=True),
        "softmax": quack.softmax,
        "rotary_embedding": lambda x, cos, sin, interleaved: apply_rotary_emb(x, cos, sin, interleaved=interleaved),
        "cross_entropy": lambda logits, labels, *defaults: quack.cross_entropy(logits, labels),
    }.get(op.name) or (op.definition.named("quack").load() if op.name == "layer_norm" else None)


def rivals(op, grad):
    """QuACK has no autograd function for `layer_norm`, so there its kernels run through Popcorn's adapter."""
    found = {"eager": _eager(op), "Inductor": torch.compile(op.reference, dynamic=False)}
    if importlib.util.find_spec("liger_kernel"):
        found["Liger"] = _liger(op, grad)
    if importlib.util.find_spec("quack"):
        found["quack"] = _quack(op)
    return {name: function for name, function in found.items() if function}
