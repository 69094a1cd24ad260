"""Each token's log-probability from a language model's head, without the full logits on any device."""

from typing import Any

import torch
from torch import Tensor

from popcorn import ArgumentError
from popcorn.declare.spec import HUGE
from popcorn.kernels import linear_logprobs as op
from popcorn.kernels._precision import common_dtype
from popcorn.nn.chunks import chunks_of, recomputed


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: float = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_stats: bool = False,
) -> Any:
    """The op of this name, by the best admitted kernel, or else by its reference in chunks."""
    options = (ignore_index, temperature, softcap, logit_scale, return_stats)
    for name, given in (("x", x), ("weight", weight), ("bias", x if bias is None else bias)):
        if not (isinstance(given, Tensor) and given.is_floating_point()):
            got = getattr(given, "dtype", type(given).__name__)
            raise ArgumentError(f"linear_logprobs: argument '{name}': expected a tensor of float dtype, got {got}")
    # Casting here lets one set of evidence serve every mix of weights and autocast. A view outlasts a new `.data`.
    dtype = common_dtype(x, weight)
    x, weight = x.to(dtype), weight.to(dtype).view_as(weight)
    bias = None if bias is None else bias.to(dtype).view_as(bias)
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return op.lean(x, weight, labels, bias, *options, otherwise=_without_kernel)
    with torch.autocast(x.device.type, enabled=False):
        return op.lean(x, weight, labels, bias, *options, otherwise=_without_kernel)


def _without_kernel(x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, *options: Any) -> Any:
    ignored, temperature, softcap, logit_scale, stats = options

    def reference(rows: Tensor, targets: Tensor, matrix: Tensor, shift: Tensor | None = None) -> Any:
        return op.reference(rows, matrix, targets, shift, ignored, temperature, softcap, logit_scale, stats)

    # Dynamo also needs these numbers read here, outside the checkpoint.
    if not (temperature > 0 and logit_scale > 0 and (softcap is None or softcap > 0)):
        raise ArgumentError(f"expected temperature, softcap and logit_scale above 0, got {options[1:4]}")
    if labels.numel() > 1 and labels.numel() * weight.shape[0] > HUGE:
        # Few kernels have evidence past 2^31 logits, but one may be admitted for each half.
        halves = zip(x.reshape(labels.numel(), x.shape[-1]).chunk(2), labels.flatten().chunk(2), strict=True)
        parts = [linear_logprobs(rows, weight, targets, bias, *options) for rows, targets in halves]
    else:
        linear = [each for each in (weight, bias) if each is not None]
        parts = [recomputed(reference, *chunk, *linear) for chunk in chunks_of(x, labels, weight.shape[0], ignored)]

    def joined(pieces: Any) -> Tensor:
        return torch.cat(pieces)[: labels.numel()].view(labels.shape)

    return tuple(joined(pieces) for pieces in zip(*parts, strict=True)) if stats else joined(parts)
