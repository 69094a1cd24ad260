"""Rotary position embeddings. Each returns its input's dtype, whatever the tables'."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from popcorn import Domain
from popcorn.declare.domains import Request


@dataclass(frozen=True)
class Table(Domain):
    """Cosines or sines of the same random angles. With `doubled`, each row holds its angles twice."""

    sine: bool
    doubled: bool = False
    usually_frozen: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        angles = request.empty(torch.float32).uniform_(-torch.pi, torch.pi, generator=request.generator("angles"))
        if self.doubled:
            half = angles[..., : angles.shape[-1] // 2]
            angles = torch.cat((half, half), -1)
        return (angles.sin() if self.sine else angles.cos()).to(request.dtype)


def batch_and_seq(tokens: int) -> dict[str, int]:
    """Few tokens are a decoding step of several sequences; many are sequences of at most 4096."""
    if tokens <= 16:
        return {"batch": tokens, "seq": 1}
    batch = 3 if tokens % 3 == 0 else max(1, tokens // 4096)
    return {"batch": batch, "seq": -(-tokens // batch)}
