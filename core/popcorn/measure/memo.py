"""Keeps what a slow reference gave, so that the next implementation's check of the same case need not run it again."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor


class Memo:
    """A result is reused only for equal inputs. The key merely narrows the search."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, list[tuple[Sequence[Any], Any]]] = defaultdict(list)

    def recall(self, key: Hashable, inputs: Sequence[Any], compute: Callable[[], Any]) -> Any:
        for earlier, result in self._kept[key]:
            if len(earlier) == len(inputs) and all(map(_equal, earlier, inputs)):
                return result
        self._kept[key].append((inputs, result := compute()))
        return result


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.dtype == other.dtype and torch.equal(one, other)
    return type(one) is type(other) and bool(one == other)
