from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from popcorn import ArgumentError, Choice, Logits, Parameter, Projection, Sizes, register_kernel
from popcorn.kernels._precision import widened


def _convolution(channels: int, out_channels: int, kernel_size: int) -> dict[str, int]:
    return {"channels": channels, "out_channels": out_channels, "kernel_size": kernel_size}


def _batch_and_seq(tokens: int) -> dict[str, int]:
    batch = 3 if tokens % 3 == 0 else 1
    return {"batch": batch, "seq": tokens // batch}


@register_kernel(
    formula="tril(conv2d(softmax(causal(scores)), weight, bias)), each window ending at its own query",
    inputs={"scores": Logits(), "weight": Projection(), "bias": Parameter(mean=0.0)},
    options={"padding": Choice((0, 1, 2))},
    sizes=Sizes(
        # The 16 heads of the Multi-Token Attention paper's 880M model, under square kernels.
        models=[_convolution(16, 16, 5), _convolution(16, 16, 3)],
        lengths=_batch_and_seq,
        checks={
            "aligned": _convolution(4, 6, 3),
            "odd": _convolution(3, 2, 4),
            "long": _convolution(2, 2, 5),
            "far": _convolution(1, 1, 3),
            **dict.fromkeys(("broad", "wide", "wide-odd", "widest", "many", "huge")),
        },
        tokens=(256, 1024, 2048),
    ),
    lengths=("batch", "seq"),
    widths=("kernel_size",),
    rows="batch",
)
def multi_token_attention(
    scores: Float[Tensor, "batch channels seq seq"],
    weight: Float[Tensor, "out_channels channels kernel_size kernel_size"],
    bias: Float[Tensor, "out_channels"] | None = None,
    padding: int = 0,
    sparse: Literal[False] = False,
) -> Float[Tensor, "batch out_channels seq2 seq2"]:
    """Causal attention weights, convolved over queries, keys and heads. seq2 is seq + 2 * padding - kernel_size + 1."""
    seq, reach = scores.shape[-1], weight.shape[-1] - 1
    if not (isinstance(padding, int) and padding >= 0 and seq + 2 * padding > reach):
        expected = f"an integer from 0 that pads seq={seq} to at least kernel_size={reach + 1}"
        raise ArgumentError(f"multi_token_attention: argument 'padding': expected {expected}, got {padding!r}")
    future = torch.ones(seq, seq, dtype=torch.bool, device=scores.device).triu(1)
    dtype = torch.promote_types(scores.dtype, weight.dtype)
    weights = widened(scores).masked_fill(future, -torch.inf).softmax(-1).to(dtype)
    # Queries are padded before the first, so that none sees a later one.
    padded = F.pad(weights, (padding, padding, reach, 2 * padding - reach))
    return F.conv2d(padded, weight.to(dtype), None if bias is None else bias.to(dtype)).tril()
