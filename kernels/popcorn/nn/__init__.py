"""Layers for hand-written models. Each loads the state dict of the torch layer that it stands in for."""

from popcorn.nn import functional
from popcorn.nn.logprobs import linear_logprobs
from popcorn.nn.loss import LinearCrossEntropyLoss
from popcorn.nn.mlp import SwiGLUMLP
from popcorn.nn.norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "LinearCrossEntropyLoss", "RMSNorm", "SwiGLUMLP", "functional", "linear_logprobs"]
