"""The short convolution and the Mamba-2 scan."""

from popcorn.declare.manifest import Adapter

ADAPTERS: tuple[Adapter, ...] = ()
