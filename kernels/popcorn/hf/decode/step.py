"""One token of every sequence. A step reads and advances only tensors that stay where they are."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from popcorn.hf import float8
from popcorn.hf.decode.cache import Layout, Preallocated
from popcorn.hf.decode.conditions import base_of
from popcorn.hf.decode.held import Uncapturable
from popcorn.hf.decode.twin import twin_of
from popcorn.hf.documents import no_mask
from popcorn.hf.mask import TWIN
from popcorn.hf.packing import cache_of

_TENSORS = ("input_ids", "position_ids", "attention_mask")
_CACHES = ("cache", "past_key_values")


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in given.items() if name not in (*_TENSORS, *_CACHES)}
    for name, value in settings.items():
        if not isinstance(value, int | None) or (value and name.startswith("output_")):
            raise Uncapturable(f"it is called with {name}")
    return settings | {"return_dict": True}


class Start:
    """What `generate` gives the model for its first step after the prompt. `settings` hold for all later steps."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.cache = cache_of(given)
        self.layout = Layout.of(self.cache)
        self.length: int = self.cache.get_seq_length(self.layout.used[0])
        self.keyword = next(name for name in _CACHES if given.get(name) is self.cache)
        self.settings = _settings(given)
        self.tokens: Tensor = given["input_ids"]
        self.positions: Any = given.get("position_ids")
        if self.tokens.shape != (self.layout.batch, 1) or self.positions is None or self.positions.dim() != 2:
            raise Uncapturable("its step is not one token of each sequence, at one position")
        self.padding = self._padding(given.get("attention_mask"))

    def require_alike(self, given: dict[str, Any]) -> None:
        """Raises unless a later step is called as this one was."""
        same_cache = cache_of(given) is self.cache and given["input_ids"].shape == self.tokens.shape
        if not (same_cache and _settings(given) == self.settings):
            raise Uncapturable("it changed its inputs or its cache partway")

    def _padding(self, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self.tokens.new_zeros(len(self.tokens))
        real = mask != 0
        if real.shape != (len(self.tokens), self.length + 1) or (real[:, :-1] > real[:, 1:]).any():
            raise Uncapturable("its attention_mask hides more than padding on the left")
        return (~real).sum(1)


class Step:
    """It holds no model, so it keeps no weights alive."""

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.cache = Preallocated(layout, capacity)
        self.tokens = self.cache.ends.new_zeros(layout.batch, 1)

    def work(self, model: Any, defers: bool, start: Start) -> Callable[[], Tensor]:
        """The function that takes a step, and returns its logits."""
        given = {**start.settings, start.keyword: self.cache, TWIN: twin_of(base_of(model), defers)}
        given |= dict(zip(_TENSORS, (self.tokens, self.cache.positions, no_mask(self.tokens.device)), strict=True))

        def take_step() -> Tensor:
            with float8.suspended():
                logits: Tensor = model(**given).logits
            self.cache.store_newest()
            return logits

        return take_step

    def begin(self, start: Start) -> None:
        self.cache.take(start.cache, start.padding, start.positions, start.length)

    def take_over(self, earlier: "Step") -> None:
        """From one whose cache is full."""
        self.cache.take(earlier.cache, earlier.cache.starts, earlier.cache.positions, earlier.cache.capacity)
