from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Boundaries, Projection, Rule, Sizes, Use, register_kernel
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._scan import spans
from popcorn.kernels.linear_attention._stateful import STATE_RULES, fit_states, sequence_lengths

# The first two cross a block of 64 tokens, and end inside one.
_CHECKS = {
    "aligned": {"batch": 2, "seq": 83, "channels": 136, "width": 4},
    "odd": {"batch": 2, "seq": 83, "channels": 17, "width": 3},
    "long": {"batch": 1, "seq": 1100, "channels": 32, "width": 7},
    "far": {"seq": FAR, "width": 4},
    "many": {"batch": 65600, "seq": 2, "channels": 16, "width": 4},
    **dict.fromkeys(("broad", "wide", "wide-odd", "widest")),
}
# Delta-rule models have no bias here, and Mamba has one.
_USES = [
    use._replace(changes={**use.changes, "activation": "silu", "bias": bias})
    for bias in (False, True)
    for use in (
        Use({}, tokens=(1024, 8192) * (not bias)),
        Use({"cu_seqlens": True}),
        Use({"output_final_state": True}, grad=False),
        Use({"initial_state": True, "output_final_state": True}, tokens=(1, 16) * (not bias), grad=False),
    )
]


def _filtered(history: Tensor, weight: Tensor, length: int) -> Tensor:
    """`history` is [batch, width + length, channels]. Its first entry is too old for any window."""
    taps = weight.unbind(1)
    y = history.narrow(1, 1, length) * taps[0]
    for at, tap in enumerate(taps[1:], start=2):
        y = y + history.narrow(1, at, length) * tap
    return y


def _packed(x: Tensor, weight: Tensor, before: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """Lays each sequence after its own state, filters the whole row, and picks out the tokens and the final states."""
    (count, width, _), total = before.shape, x.shape[1]
    if type(cu_seqlens) is Tensor and not cu_seqlens.is_meta and not torch.compiler.is_compiling():
        spans(cu_seqlens, total)
    edges, token = cu_seqlens.long().contiguous(), torch.arange(total, device=x.device)
    windows = torch.arange(count * width, device=x.device).view(count, width)
    # Each sequence up to a token's own puts one state before it.
    places = token + width * torch.searchsorted(edges, token, right=True)
    history = x.new_zeros(count * width + total, x.shape[2]).index_copy(0, places, x[0])
    history = history.index_copy(0, (windows + edges[:-1, None]).flatten(), before.flatten(0, 1))
    y = _filtered(history[None], weight, history.shape[0] - width)
    return y[:, places - width], history[windows + edges[1:, None]]


@register_kernel(
    formula="y[t] = activation(sum_i weight[:, i] * x[t - width + 1 + i] + bias)",
    inputs={"weight": Projection(), "cu_seqlens": Boundaries("seq")},
    rules=[*STATE_RULES, Rule("weight", "a width of at least 1", lambda d: d["width"] >= 1)],
    sizes=Sizes(
        # Qwen3-Next 80B, Kimi Linear 48B and DeltaNet 1.3B.
        [{"channels": channels, "width": 4} for channels in (8192, 4096, 2048)],
        sequence_lengths,
        _CHECKS,
        fit=fit_states,
        uses=_USES,
    ),
    lengths=("batch", "seq", "states", "boundaries"),
    widths=("channels",),
    rows="batch",
    follows_autocast=False,
)
def causal_conv1d(
    x: Float[Tensor, "batch seq channels"],
    weight: Float[Tensor, "channels width"],
    bias: Float[Tensor, "channels"] | None = None,
    activation: Literal["silu", "swish"] | None = None,
    initial_state: Float[Tensor, "states channels width"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq channels"]
    | tuple[Float[Tensor, "batch seq channels"], Float[Tensor, "states channels width"]]
):
    """A causal convolution of each channel. A state holds a sequence's last `width` inputs, oldest first."""
    wide, seq = widened(x), x.shape[1]
    channels, width = weight.shape
    count = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    before = wide.new_zeros(count, width, channels) if initial_state is None else initial_state.mT.to(wide.dtype)
    if cu_seqlens is None:
        history = torch.cat((before, wide), 1)
        y, after = _filtered(history, weight, seq), history.narrow(1, seq, width)
    else:
        y, after = _packed(wide, weight, before, cu_seqlens)
    if bias is not None:
        y = y + bias
    y = (F.silu(y) if activation else y).to(x.dtype)
    if not output_final_state:
        return y
    return y, after.mT.to(x.dtype, copy=True, memory_format=torch.contiguous_format)
