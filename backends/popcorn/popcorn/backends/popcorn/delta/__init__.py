"""The gated delta rule, in chunks."""

from popcorn.declare.manifest import Adapter

ADAPTERS: tuple[Adapter, ...] = ()
