"""Softmax attention with every option: `attend`, and beside it sinks, dropout and windows with no mask."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from popcorn.kernels._precision import common_dtype, widened
from popcorn.kernels.attention._attend import Essential, aligned, attend, essential, last_rows, with_dense_gradient
from popcorn.kernels.attention._flash import flash, flash_takes
from popcorn.kernels.attention._scores import distances, in_blocks, masked, products, shared, weighted_sum, within
from popcorn.kernels.linear_attention._scan import no_autocast

Part = Callable[[int, int], Tensor]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    dropout_p: float,
) -> Tensor:
    common = common_dtype(q, k, v)
    call = essential(q.to(common), k.to(common), v.to(common), causal, window)
    # torch's kernels scale what is kept by 1 / (1 - dropout_p).
    fusable = softcap is None and sinks is None and dropout_p < 1
    needs_mask = call.window is not None or (call.causal and call.q.shape[1] != call.k.shape[1])
    # Even a window that hides nothing comes this way, and so a caller can stay clear of cuDNN's plan for each length.
    if fusable and (needs_mask or window is not None) and flash_takes(call.q, call.k, call.v, dropout_p):
        output = flash(call.q, call.k, call.v, call.causal, scale, call.window, dropout_p)
    elif sinks is None and not dropout_p:
        return attend(q, k, v, causal, scale, window, softcap)
    elif fusable and not needs_mask and call.k.shape[1] > 1 and q.numel() > 0:
        output = _fused_with_dropout(call, scale, dropout_p)
    else:
        output = _written_out(call, scale, softcap, sinks, dropout_p)
    return last_rows(output, q.shape[1]).to(common_dtype(q)).contiguous()


def _fused_with_dropout(call: Essential, scale: float | None, dropout_p: float) -> Tensor:
    q, k, v = (aligned(tensor).transpose(1, 2) for tensor in call[:3])
    if q.dtype == torch.float32:
        # The GPU kernel that takes float32 takes no groups, and torch would build the scores instead.
        k, v = shared(k, q.shape[1]), shared(v, q.shape[1])
    with no_autocast(q):
        output = F.scaled_dot_product_attention(q, k, v, None, dropout_p, call.causal, scale=scale, enable_gqa=True)
    return with_dense_gradient(output.transpose(1, 2))


def _written_out(
    call: Essential, scale: float | None, softcap: float | None, sinks: Tensor | None, dropout_p: float
) -> Tensor:
    q, k, v, causal, window = call
    (batch, seq, heads, width), keys = q.shape, k.shape[1]

    def part(start: int, end: int) -> Tensor:
        first, stop = start + keys - seq, end + keys - seq
        low = 0 if window is None or start == 0 else max(0, first - window + 1)
        high = stop if causal else keys if window is None or end == seq else min(keys, stop + window - 1)
        seen = within(distances(end - start, high - low, first - low, q.device), causal, window)
        scores = products(widened(q[:, start:end]), widened(k[:, low:high])) * (width**-0.5 if scale is None else scale)
        scores = masked(scores if softcap is None else softcap * torch.tanh(scores / softcap), seen)
        if sinks is not None:
            scores = torch.cat((scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)), -1)
        weights = scores.softmax(-1)[..., : high - low].where(seen, 0)
        return weighted_sum(F.dropout(weights, dropout_p), widened(v[:, low:high]))

    inputs = (q, k, v) if sinks is None else (q, k, v, sinks)
    return in_blocks(_drawing_alike(part, q) if dropout_p else part, inputs, batch * heads * keys)


def _drawing_alike(part: Part, q: Tensor) -> Part:
    """The backward computes each of several blocks again, and must drop what the forward dropped."""
    states: dict[int, Any] = {}

    def block(start: int, end: int) -> Tensor:
        if end - start == q.shape[1]:
            return part(start, end)
        if start not in states:
            states[start] = torch.get_rng_state(), *get_device_states(q)
            return part(start, end)
        on_host, devices, on_devices = states[start]
        with torch.random.fork_rng(devices, device_type=q.device.type):
            torch.set_rng_state(on_host)
            if devices:
                set_device_states(devices, on_devices, device_type=q.device.type)
            return part(start, end)

    return block
