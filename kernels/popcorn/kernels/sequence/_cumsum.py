"""Running sums along a sequence."""

from typing import Any

from torch import Tensor

from popcorn import Use
from popcorn.declare.spec import FAR
from popcorn.kernels.linear_attention._stateful import sequence_lengths
from popcorn.kernels.sequence._sequences import TRAINING_TOKENS, from_chunks, in_chunks, sequence_sizes


def _lengths(tokens: int) -> dict[str, int]:
    lengths = sequence_lengths(tokens)
    return {"batch": lengths["batch"], "first": lengths["seq"], "second": 5}


# Either middle axis can be the sequence, so both are lengths, and both cross a chunk in the first check.
EITHER_LAYOUT: dict[str, Any] = {
    "sizes": sequence_sizes(
        # The gates of Kimi Linear and GLA 1.3B.
        [{"second": 32, "width": 128}, {"second": 4, "width": 256}],
        {
            "aligned": {"batch": 2, "first": 83, "second": 67, "width": 40},
            "odd": {"batch": 2, "first": 83, "width": 17},
            "long": {"width": 136},
            "far": {"first": FAR, "second": 2},
            "many": {"batch": 4100, "first": 2, "second": 16, "width": 16},
        },
        lengths=_lengths,
        tokens=TRAINING_TOKENS,
        uses=[Use({"head_first": True}, far={"first": 2, "second": FAR})],
    ),
    "lengths": ("batch", "first", "second"),
    "rows": "batch",
    "follows_autocast": False,
}


def running_sum(x: Tensor, axis: int, reverse: bool, scale: float | None) -> Tensor:
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return sums if scale is None else sums * scale


def sums_within_chunks(x: Tensor, chunk_size: int, reverse: bool, scale: float | None) -> Tensor:
    return from_chunks(running_sum(in_chunks(x, chunk_size), 2, reverse, scale), x.shape[1])
