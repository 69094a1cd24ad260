"""Linear cross entropy in chunks of tokens: three cuBLAS products a chunk, and logits for one chunk only.

The loss is a scalar, so the forward computes the gradients too, and the backward only scales them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, loss_kernels
from popcorn.backends.popcorn.loss import Scoring, fitted, reduce, row_losses
from popcorn.kernels._adapting import dense, needs_grad, product_dtype, refuse_second_order

CHUNK_BYTES = 2**29
# Each chunk rounds the weight's gradient once. Past this many, bfloat16 would lose too much, so it is summed in
# float16, which has three more bits in the same memory, scaled so that it cannot overflow.
MOST_BFLOAT16_CHUNKS = 8
_FLOAT16_GAIN = 256.0
_FLOAT16_ROOM = 60000.0


class _Setting(NamedTuple):
    ignored: int
    mean: bool
    scoring: Scoring
    dtype: torch.dtype


class _Gradient(NamedTuple):
    """The true gradient is `value * factor`."""

    value: Tensor
    factor: Tensor | None


def _chunks(tokens: int, row_bytes: int, training: bool) -> list[slice]:
    """With no gradients to hold there is room for larger chunks, which multiply a little faster."""
    most = max(256, CHUNK_BYTES * (1 if training else 2) // max(row_bytes, 1) // 256 * 256)
    even = -(-tokens // max(1, -(-tokens // most)))
    size = max(1, min(most, -(-even // 128) * 128))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _rescaled(source: Tensor, dtype: torch.dtype, factor: Tensor | None) -> Tensor:
    """Reuses the memory of `source` if `dtype` has the same size."""
    target = source.view(dtype) if dtype.itemsize == source.element_size() else torch.empty_like(source, dtype=dtype)
    block, _, warps, _, per_sm = configs.RESCALE
    programs = min(-(-source.numel() // block), configs.capacity(source.get_device())[0] * per_sm)
    loss_kernels.rescale.launch(programs, warps, source, target, factor, source.numel(), dtype == source.dtype, block)
    return source if dtype == source.dtype else target


class _Pass:
    """One sweep over the chunks. `needed` is for x, the weight and the bias."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None,
        setting: _Setting,
        needed: tuple[bool, ...],
    ) -> None:
        self.setting, self.needed = setting, needed
        self.labels = labels.reshape(-1).contiguous()
        self.x = x.reshape(len(self.labels), x.shape[-1])
        self.weight = weight.to(setting.dtype)
        self.bias = None if bias is None else dense(bias.to(setting.dtype))
        self.vocab = len(weight)
        # cuBLAS is several times slower unless sizes are multiples of 8, so an odd vocabulary's last words are
        # multiplied apart, and rows are padded. With no padding it can add the bias before it rounds.
        aligned = self.vocab // 8 * 8
        self.parts = [part for part in (slice(0, aligned), slice(aligned, self.vocab)) if part.start < part.stop]
        self.stride = self.vocab if bias is not None and aligned == self.vocab else -(-self.vocab // 64) * 64
        self.chunks = _chunks(len(self.labels), self.stride * setting.dtype.itemsize, any(needed))
        self.buffer = self.weight.new_empty(self.chunks[0].stop if self.chunks else 0, self.stride)
        self.losses = x.new_empty(len(self.labels), dtype=torch.float32)

    def loss(self) -> Tensor:
        for chunk in self.chunks:
            logits = self._logits(self.x[chunk].to(self.setting.dtype))
            row_losses(
                logits, self.stride, self.labels[chunk], None, self.losses[chunk], None,
                self.setting.ignored, None, self.setting.scoring,
            )  # fmt: skip
        return self._total()

    def loss_and_gradients(self) -> tuple[Tensor, list[_Gradient | None]]:
        dtype, (for_x, for_weight, for_bias) = self.setting.dtype, self.needed
        many = for_weight and len(self.chunks) > MOST_BFLOAT16_CHUNKS
        scaled = bool(self.chunks) and (dtype == torch.float16 or (dtype == torch.bfloat16 and many))
        share = self.losses.new_empty(())
        reduce(self.labels, None, share, self.setting.ignored, self.setting.mean)
        # In float16 a row's share of the mean would underflow, so it is applied last.
        factor, gain = (share.new_full((), _FLOAT16_GAIN), _FLOAT16_GAIN) if scaled else (share, 1.0)
        x_scale = self._float16_scale() if scaled and for_weight else None

        dx = self.x.new_empty(self.x.shape, dtype=dtype) if for_x else None
        dweight = None
        if for_weight:
            allocate = self.weight.new_empty if self.chunks else self.weight.new_zeros
            dweight = allocate(self.weight.shape, dtype=torch.float16 if scaled else dtype)
        dbias = self.losses.new_zeros(self.vocab) if for_bias else None
        for chunk in self.chunks:
            x = self.x[chunk].to(dtype)
            gradient = self._logits(x)
            self._replace_by_gradient(gradient, chunk, factor)
            if dx is not None:
                for part in self.parts:
                    dx[chunk].addmm_(gradient[:, part], self.weight[part], beta=int(part.start > 0), alpha=1 / gain)
            if dbias is not None:
                dbias.add_(gradient.sum(0, dtype=torch.float32), alpha=1 / gain)
            if dweight is None:
                continue
            if x_scale is not None:
                x = (x.float() * x_scale).half()
                if dtype != torch.float16:
                    gradient = _rescaled(self.buffer[: len(x)], torch.float16, None)[:, : self.vocab]
            for part in self.parts:
                dweight[part].addmm_(
                    gradient[:, part].T, x, beta=int(chunk.start > 0), alpha=1 / len(self.chunks) if scaled else 1
                )

        left = share if scaled else None
        factors = (left, None if x_scale is None else share * (len(self.chunks) / gain) / x_scale, left)
        pairs = zip((dx, dweight, dbias), factors, strict=True)
        return self._total(), [None if value is None else _Gradient(value, factor) for value, factor in pairs]

    def _logits(self, x: Tensor) -> Tensor:
        logits = self.buffer[: len(x), : self.vocab]
        for part in self.parts:
            if self.bias is None:
                torch.mm(x, self.weight[part].T, out=logits[:, part])
            else:
                torch.addmm(self.bias[part], x, self.weight[part].T, out=logits[:, part])
        return logits

    def _replace_by_gradient(self, logits: Tensor, chunk: slice, factor: Tensor) -> None:
        warps, block = fitted(configs.LOSS_IN_PLACE, self.vocab)
        scoring = self.setting.scoring
        loss_kernels.forward_and_gradient.launch(
            len(logits), warps, logits, self.labels[chunk], self.losses[chunk], factor,
            self.stride, self.vocab, self.setting.ignored, *scoring, scoring.smoothing != 0, block,
        )  # fmt: skip

    def _float16_scale(self) -> Tensor:
        """No logit's gradient exceeds 1, so a column's absolute sum over a chunk bounds what that chunk adds."""
        sums = [torch.linalg.vector_norm(self.x[chunk], 1, 0, dtype=torch.float32) for chunk in self.chunks]
        return (_FLOAT16_ROOM / _FLOAT16_GAIN) / torch.stack(sums).max().clamp_min(1e-20)

    def _total(self) -> Tensor:
        total: Tensor = reduce(self.labels, self.losses, None, self.setting.ignored, self.setting.mean)
        return total


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, setting: _Setting) -> Tensor:
        ctx.save_for_backward(x, weight, labels, bias)
        ctx.setting = setting
        loss, ctx.gradients = _Pass(x, weight, labels, bias, setting, ctx.needs_input_grad[:3]).loss_and_gradients()
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        x, weight, labels, bias = ctx.saved_tensors
        # They are scaled in place and given away, so a second backward computes them again.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            gradients = _Pass(x, weight, labels, bias, ctx.setting, ctx.needs_input_grad[:3]).loss_and_gradients()[1]
        results = []
        for gradient, like in zip(gradients, (x, weight, bias), strict=True):
            if gradient is not None:
                factor = upstream if gradient.factor is None else upstream * gradient.factor
                gradient = _rescaled(gradient.value, like.dtype, factor).view(like.shape)
            results.append(gradient)
        return *results, None, None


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
    scoring = Scoring.of(label_smoothing, softcap)
    setting = _Setting(int(ignore_index), reduction == "mean", scoring, product_dtype(x, weight))
    if needs_grad(x, weight, bias):
        return _LinearLoss.apply(x, weight, bias, labels, setting)
    with torch.no_grad():
        return _Pass(x, weight, labels, bias, setting, (False, False, False)).loss()
