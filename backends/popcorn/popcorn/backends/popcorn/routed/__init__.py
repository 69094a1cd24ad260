"""A mixture of experts, in grouped products."""

from popcorn.declare.manifest import Adapter

ADAPTERS: tuple[Adapter, ...] = ()
