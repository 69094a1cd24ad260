"""Norms, activations, rotary embedding, losses and linear layers."""

from popcorn.declare.manifest import Adapter

ADAPTERS: tuple[Adapter, ...] = ()
