"""Plain softmax attention, through torch's own kernels wherever they can express it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.kernels._precision import common_dtype, widened
from popcorn.kernels.attention._scores import distances, in_blocks, products, softmax_over, weighted_sum, within
from popcorn.kernels.linear_attention._scan import no_autocast


class Essential(NamedTuple):
    """A call without the queries that see nothing, the keys that none sees, and the masks that hide nothing."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    window: int | None


def essential(q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int | None) -> Essential:
    ahead = 0 if causal else None if window is None else window - 1
    if ahead is not None and (blind := q.shape[1] - k.shape[1] - ahead) > 0:
        q = q[:, blind:]
    if window is not None and (unseen := k.shape[1] - q.shape[1] - window + 1) > 0:
        k, v = k[:, unseen:], v[:, unseen:]
    if q.shape[1] == 1:
        return Essential(q, k, v, False, None)
    if window is not None and window >= q.shape[1] and window >= k.shape[1]:
        window = None
    return Essential(q, k, v, causal, window)


def last_rows(tensor: Tensor, count: int) -> Tensor:
    """Exactly `count` positions: cut at the front, or padded there with zeros."""
    return tensor if tensor.shape[1] == count else F.pad(tensor, (0, 0, 0, 0, count - tensor.shape[1], 0))


def aligned(tensor: Tensor) -> Tensor:
    """Fused kernels read 16 bytes at a time at any stride, so a view of a cache or of a projection needs no copy."""
    if torch.compiler.is_compiling():
        return tensor
    *strides, last = tensor.stride()
    whole_rows = tensor.is_contiguous() or all(stride > 0 and stride % 8 == 0 for stride in strides)
    if whole_rows and last == 1 and tensor.storage_offset() % 8 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _dense_gradients(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else aligned(gradient.contiguous()) for gradient in gradients)


def with_dense_gradient(output: Tensor) -> Tensor:
    """torch keeps one cuDNN backward plan for a call's inputs, and reads every incoming gradient like the first."""
    if torch.compiler.is_compiling():
        # A graph holds no hook, and Inductor lays a copy out as it likes. But the backward of picking a row writes a
        # new row, which has only one layout.
        return output.reshape(1, -1)[0].view(output.shape)
    if output.grad_fn is not None:
        output.grad_fn.register_prehook(_dense_gradients)
    return output


def _fused(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, seen: Tensor | None) -> Tensor:
    batch, seq, heads, width = q.shape
    q, k, v = aligned(q), aligned(k).transpose(1, 2), aligned(v).transpose(1, 2)
    group = heads // k.shape[1]
    if seq == 1 and seen is None:
        # As the queries of their one key head, a group reads the cache once.
        output = F.scaled_dot_product_attention(q.reshape(batch, -1, group, width), k, v, scale=scale)
        return with_dense_gradient(output).reshape(q.shape)
    if group > 1 and (seen is not None or q.dtype == torch.float32):
        # The GPU kernel that takes masks and float32 takes no groups, and torch would build the scores instead.
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    grouped = True if group > 1 else False  # noqa: SIM210 - a symbolic comparison is no bool
    output = F.scaled_dot_product_attention(
        q.transpose(1, 2), k, v, seen, is_causal=causal, scale=scale, enable_gqa=grouped
    )
    return with_dense_gradient(output.transpose(1, 2))


def _written_out(q: Tensor, k: Tensor, v: Tensor, scale: float | None, softcap: float | None, seen: Tensor) -> Tensor:
    scores = products(widened(q), widened(k)) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    return weighted_sum(softmax_over(scores, seen), widened(v))


def _attend(call: Essential, scale: float | None, softcap: float | None) -> Tensor:
    q, k, v, causal, window = call
    (batch, seq, heads, _), keys = q.shape, k.shape[1]
    # For float64 on a GPU, torch would hold every score at once.
    fusable = softcap is None and q.dtype != torch.float64 and keys > 1 and q.numel() > 0
    if fusable and window is None and (not causal or seq == keys):
        with no_autocast(q):
            return _fused(q, k, v, scale, causal, None)

    def part(start: int, end: int) -> Tensor:
        first, stop = start + keys - seq, end + keys - seq
        low = 0 if window is None or start == 0 else max(0, first - window + 1)
        high = stop if causal else keys if window is None or end == seq else min(keys, stop + window - 1)
        seen = within(distances(end - start, high - low, first - low, q.device), causal, window)
        inputs = q[:, start:end], k[:, low:high], v[:, low:high]
        return _fused(*inputs, scale, False, seen) if fusable else _written_out(*inputs, scale, softcap, seen)

    return in_blocks(part, (q, k, v), keys if fusable else batch * heads * keys)


def attend(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None, softcap: float | None
) -> Tensor:
    common = common_dtype(q, k, v)
    output = _attend(essential(q.to(common), k.to(common), v.to(common), causal, window), scale, softcap)
    return last_rows(output, q.shape[1]).to(common_dtype(q)).contiguous()
