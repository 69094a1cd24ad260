"""What the ops over [batch, seq, ...] tensors share: their sizes, and the cutting of a sequence into chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import Choice, Sizes, Switch
from popcorn.declare.spec import FAR, Dims
from popcorn.kernels.linear_attention._stateful import TIMED_TOKENS, sequence_lengths

CHUNK_SIZE = Choice((64, 16))
# Gates are often scaled by 1 / ln 2, for kernels that use exp2.
SCALE = Switch(off=None, on=1.44, probe=-0.37)
# What works on whole chunks has no part in decoding.
TRAINING_TOKENS = (256, 2048, 16384)
# It crosses a chunk of 64 tokens, and ends inside one.
TWO_CHUNKS = {"batch": 2, "seq": 83}


def sequence_sizes(models: Sequence[Dims], checks: Mapping[str, Dims | None], **others: Any) -> Sizes:
    """Checked only at the shapes that `checks` names, and far along a sequence."""
    dropped = dict.fromkeys(("odd", "long", "broad", "many", "wide", "wide-odd", "widest"))
    return replace(
        Sizes(models, sequence_lengths, {**dropped, "far": {"seq": FAR}, **checks}, tokens=TIMED_TOKENS), **others
    )


def head_checks(width: str) -> dict[str, Dims | None]:
    return {
        "aligned": {"heads": 3, width: 40} | TWO_CHUNKS,
        "odd": {"heads": 3, width: 17} | TWO_CHUNKS,
        "long": {"heads": 2, width: 136},
        "many": {"heads": 16, width: 16, "batch": 4100, "seq": 2},
    }


def in_chunks(x: Tensor, size: int) -> Tensor:
    """[batch, seq, heads, width] as [batch, chunks, size, heads, width], with zeros after the last token."""
    chunks = (x.shape[1] + size - 1) // size
    return torch.unflatten(F.pad(x, (0, 0, 0, 0, 0, chunks * size - x.shape[1])), 1, (chunks, size))


def from_chunks(chunks: Tensor, length: int) -> Tensor:
    return chunks.flatten(1, 2).narrow(1, 0, length)
