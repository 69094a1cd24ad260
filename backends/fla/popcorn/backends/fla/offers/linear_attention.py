"""Linear attention with slots, feature maps or test-time training."""

from popcorn.declare.manifest import Adapter

ADAPTERS: tuple[Adapter, ...] = ()
