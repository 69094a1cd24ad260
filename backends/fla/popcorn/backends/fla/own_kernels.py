"""FLA hands some calls to flash-qla, flash-kda or TileLang if they are installed. It was judged without them."""

import functools
from typing import Any

from fla.backends import BackendRegistry
from popcorn.implementations.untuned import is_untuned


@functools.cache
def keep_to_own_kernels() -> None:
    """In calls through Popcorn only."""
    others = BackendRegistry._get_sorted_backends

    def others_unless_judged(registry: Any) -> Any:
        return [] if is_untuned("fla") else others(registry)

    BackendRegistry._get_sorted_backends = others_unless_judged
