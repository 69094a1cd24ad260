"""Log-probabilities of a linear layer, in slices of the vocabulary: logits exist for one slice only.

The backward computes each slice's logits again. A slice has every token, so its part of the weight's gradient is one
product and is rounded once, however long the batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, logprob_kernels
from popcorn.kernels._adapting import dense, needs_grad, product_dtype, refuse_second_order

SLICE_BYTES = 2**29
STATE_SIZE = logprob_kernels.STATE_SIZE.value
_CUBLAS_WIDENS = torch.__version__ >= "2.8" and not torch.version.hip


class Setting(NamedTuple):
    """The first three are the kernels' own, in their order."""

    ignored: int
    scale: float
    cap: float
    stats: bool
    dtype: torch.dtype

    @staticmethod
    def of(
        dtype: torch.dtype, ignored: int, temperature: float, softcap: float | None, logit_scale: float, stats: bool
    ) -> "Setting":
        scale, cap = (temperature, 0.0) if softcap is None else (softcap, softcap / temperature)
        return Setting(int(ignored), float(logit_scale / scale), float(cap), bool(stats), dtype)


def _slices(vocab: int, column_bytes: int) -> list[slice]:
    """cuBLAS is several times slower unless sizes are multiples of 8, so an odd vocabulary's last words go apart."""
    aligned, most = vocab // 8 * 8, max(256, SLICE_BYTES // max(column_bytes, 1) // 256 * 256)
    even = -(-aligned // max(1, -(-aligned // most)))
    size = max(256, -(-even // 256) * 256)
    whole = [slice(first, min(first + size, aligned)) for first in range(0, aligned, size)]
    return whole if aligned == vocab else [*whole, slice(aligned, vocab)]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor, Tensor, int]]:
    """Each slice, its weights, its logits in a buffer that the next one reuses, and their stride."""
    parts = _slices(len(weight), len(x) * x.element_size())
    strides = [-(-(part.stop - part.start) // 64) * 64 for part in parts]
    buffer = x.new_empty(len(x) * max(strides, default=0))
    for part, stride in zip(parts, strides, strict=True):
        weights = weight[part].to(x.dtype)
        logits = buffer.as_strided((len(x), len(weights)), (stride, 1))
        if bias is None:
            torch.mm(x, weights.T, out=logits)
        else:
            torch.addmm(bias[part].to(x.dtype), x, weights.T, out=logits)
        yield part, weights, logits, stride


def _as_rows(x: Tensor, labels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.reshape(labels.numel(), x.shape[-1]).to(dtype), dense(labels.long())


def forward(
    x: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None, setting: Setting
) -> tuple[tuple[Tensor, ...], Tensor]:
    """The results, and the state that the backward needs."""
    x, labels = _as_rows(x, labels, setting.dtype)
    logprobs, entropy, mean, logsumexp = (torch.empty_like(labels, dtype=torch.float32) for _ in range(4))
    results = (logprobs, entropy, torch.empty_like(labels), mean, logsumexp)
    state, tile = logprobs.new_empty(len(x), STATE_SIZE), configs.LOGPROBS
    for part, weights, logits, stride in _logits(x, weight, bias):
        logprob_kernels.forward.launch(
            len(x), tile.warps, logits, labels, state, *results,
            stride, part.start, len(weights), *setting[:3], tile.block,
        )  # fmt: skip
    return results if setting.stats else results[:1], state


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    """In float32, since the slices' parts of a sum may cancel."""
    widens = left.is_cuda and _CUBLAS_WIDENS and left.dtype != torch.float32
    if widens and not (left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation):
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).float()


def backward(
    saved: Sequence[Any], upstream: Sequence[Tensor], setting: Setting, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """`saved` is the forward's four tensors and its state. `needed` and the results are for x, the weight, the bias."""
    given, weight, labels, bias, state = saved
    x, labels = _as_rows(given, labels, setting.dtype)
    floats = [*upstream[:2], *upstream[3:]] if setting.stats else [upstream[0], *[torch.zeros_like(upstream[0])] * 3]
    by_row, tile = dense(torch.stack(floats, -1)), configs.LOGPROBS
    dx = state.new_zeros(x.shape) if needed[0] else None
    dweight = x.new_empty(weight.shape) if needed[1] else None
    dbias = state.new_empty(len(weight)) if needed[2] else None
    with torch.autocast(x.device.type, enabled=False):
        for part, weights, gradient, stride in _logits(x, weight, bias):
            logprob_kernels.backward.launch(
                len(x) * -(-stride // tile.block), tile.warps, gradient, labels, state, by_row,
                stride, part.start, len(weight), *setting[:3], tile.block,
            )  # fmt: skip
            if dx is not None:
                dx += _wide_product(gradient, weights)
            if dweight is not None:
                torch.mm(gradient.T, x, out=dweight[part])
            if dbias is not None:
                torch.sum(gradient, 0, dtype=torch.float32, out=dbias[part])
    return None if dx is None else dx.view(given.shape), dweight, dbias


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, setting: Setting) -> Any:
        results, state = forward(x, weight, labels, bias, setting)
        ctx.save_for_backward(x, weight, labels, bias, state)
        ctx.setting = setting
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        return *backward(ctx.saved_tensors, upstream, ctx.setting, ctx.needs_input_grad), None, None


def linear_logprobs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    temperature: float,
    softcap: float | None,
    logit_scale: float,
    return_stats: bool,
) -> Any:
    setting = Setting.of(product_dtype(x, weight), ignore_index, temperature, softcap, logit_scale, return_stats)
    if needs_grad(x, weight, bias):
        results = _Logprobs.apply(x, weight, bias, labels, setting)
    else:
        with torch.no_grad():
            results = forward(x, weight, labels, bias, setting)[0]
    return results if return_stats else results[0]
