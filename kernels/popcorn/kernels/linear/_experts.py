"""What joins an expert's gate and up projections."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Gate(NamedTuple):
    """The options of `experts`, in its order."""

    gate: str = "swiglu"
    interleaved: bool = False
    alpha: float = 1.0
    up_offset: float = 0.0
    limit: float | None = None
    limit_after: bool = False

    def apply(self, projected: Tensor) -> Tensor:
        gate, up = projected.unflatten(-1, (-1, 2)).unbind(-1) if self.interleaved else projected.tensor_split(2, -1)
        if self.limit is None:
            gate = self._activated(gate)
        elif self.limit_after:
            gate, up = self._activated(gate).clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        else:
            gate, up = self._activated(gate.clamp(max=self.limit)), up.clamp(-self.limit, self.limit)
        return gate * (up + self.up_offset if self.up_offset else up)

    def _activated(self, gate: Tensor) -> Tensor:
        if self.alpha == 1:
            return F.silu(gate) if self.gate == "swiglu" else F.gelu(gate, approximate="tanh")
        if self.gate == "swiglu":
            return gate * torch.sigmoid(gate * self.alpha)
        return F.gelu(gate * self.alpha, approximate="tanh") / self.alpha


def sorted_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The flattened choices' places, sorted by expert, and where each expert's end. Those of no expert come last."""
    ids, order = choices.flatten().long().clamp(-1, experts).remainder(experts + 1).sort(stable=True)
    return order, torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)
