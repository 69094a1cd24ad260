"""torch's norm layers, through dispatch. Like the ops, they return their input's dtype even under autocast."""

import torch
from torch import Tensor

from popcorn import ArgumentError
from popcorn.kernels import layer_norm, rms_norm


def _flat(layer: torch.nn.RMSNorm | torch.nn.LayerNorm, x: Tensor) -> tuple[Tensor, Tensor]:
    """The input and the weight, with the normalised axes as one."""
    shape = layer.normalized_shape
    if len(shape) > 1:
        if tuple(x.shape[-len(shape) :]) != tuple(shape):
            raise ArgumentError(f"expected an input whose shape ends in {list(shape)}, got {list(x.shape)}")
        return x.flatten(-len(shape)), x.new_ones(shape).flatten() if layer.weight is None else layer.weight.flatten()
    return x, x.new_ones(shape) if layer.weight is None else layer.weight


class RMSNorm(torch.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        rows, weight = _flat(self, x)
        # torch's default is the epsilon of the dtype that it computes in.
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if self.eps is None else self.eps
        y: Tensor = rms_norm(rows, weight, None, eps)
        return y if len(self.normalized_shape) == 1 else y.reshape(x.shape)


class LayerNorm(torch.nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        rows, weight = _flat(self, input)
        y: Tensor = layer_norm(rows, weight, None if self.bias is None else self.bias.flatten(), self.eps)
        return y if len(self.normalized_shape) == 1 else y.reshape(input.shape)
