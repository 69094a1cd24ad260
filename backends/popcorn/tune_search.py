"""What `tune.py` searches: one entry of a module's tiles, the values to try, and the calls that rank them."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What the workloads are sized by when they are timed.
ELEMENTS = 2**26
# A call to time, and how many bytes it must move.
Work = tuple[Callable[[], Any], int]


class Search(NamedTuple):
    """`workloads` builds, for a number of elements, the calls whose summed time ranks the `tiles`.

    Each of those makes at most so many `calls` of an op.
    """

    module: ModuleType
    table: str
    key: int | None
    tiles: Sequence[Any]
    workloads: Callable[[int], list[Work]]
    part: str = ""
    calls: int = 1

    @contextlib.contextmanager
    def trying(self, tile: Any) -> Iterator[None]:
        before = self.apply(tile)
        try:
            yield
        finally:
            self.apply(before)

    def apply(self, tile: Any) -> Any:
        """Returns the tile that it replaces."""
        tables: dict[Any, Any] = vars(self.module)
        entries, key = (tables, self.table) if self.key is None else (tables[self.table], self.key)
        before = getattr(entries[key], self.part) if self.part else entries[key]
        entries[key] = entries[key]._replace(**{self.part: tile}) if self.part else tile
        # The launchers remember their plans.
        for module in [each for name, each in sys.modules.items() if name.startswith("popcorn.backends.popcorn.")]:
            for value in vars(module).values():
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
        return before


def values(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
