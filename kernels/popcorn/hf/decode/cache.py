"""A preallocated cache. All layers lie in one tensor, so a step stores all its keys and values at once, at its end."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from popcorn.hf.decode.held import Uncapturable


class Layout(NamedTuple):
    """`used` numbers the layers that hold anything, and `windows` has for each the window that it keeps, if any."""

    layers: int
    used: tuple[int, ...]
    windows: tuple[int | None, ...]
    batch: int
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(cache: Any) -> "Layout":
        """Of the cache that a prompt has filled."""
        if type(cache) is not DynamicCache or cache.offloading:
            raise Uncapturable("it uses no cache" if cache is None else "its cache is not a plain DynamicCache")
        if others := {type(each) for each in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
            raise Uncapturable(f"its cache has a {min(kind.__name__ for kind in others)}")
        used = {at: layer for at, layer in enumerate(cache.layers) if layer.get_seq_length()}
        tensors = [each for layer in used.values() for each in (layer.keys, layer.values)]
        if not used:
            raise Uncapturable("it left its cache empty, as it does in training with gradient checkpointing")
        if len(forms := {(*each.shape[:2], each.shape[3], each.device) for each in tensors}) > 1:
            raise Uncapturable("its keys and values differ in shape, or lie on several devices")
        batch, heads, width, device = forms.pop()
        # Under autocast a norm may have widened the keys.
        dtype = min((each.dtype for each in tensors), key=lambda each: each.itemsize)
        windows = tuple(layer.sliding_window if layer.is_sliding else None for layer in used.values())
        return Layout(len(cache.layers), tuple(used), windows, batch, heads, width, dtype, device)


class Pending:
    """Takes the place of a layer's keys, on their way to the attention function. Any other use of it raises."""

    def __init__(self, layer: "Layer", key: Any) -> None:
        self.layer, self.key = layer, key


class Layer(StaticLayer):  # type: ignore[misc]
    """`newest` is the key and the value that its attention has left to be stored. `unturned` rotates by nothing."""

    def __init__(
        self, states: Tensor, window: int | None, starts: Tensor, ends: Tensor, unturned: tuple[Tensor, Tensor]
    ) -> None:
        super().__init__(states.shape[3])
        self.window = window
        self.keys, self.values, self.starts, self.ends, self.unturned = states[0], states[1], starts, ends, unturned
        self.cumulative_length, self.is_initialized = ends[0], True
        self.newest: tuple[Tensor, Tensor] | None = None

    def update(self, key_states: Any, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return Pending(self, key_states), value_states


class Preallocated(Cache):  # type: ignore[misc]
    """A sequence's tokens lie from its place in `starts`, past its left padding, up to `ends`, which all share.

    `positions` are those of the next tokens.
    """

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity = layout, capacity
        self.starts = torch.zeros(layout.batch, dtype=torch.int64, device=layout.device)
        # One launch advances both.
        self._counters = self.starts.new_zeros(2, layout.batch)
        self.ends, self.positions = self._counters[0], self._counters[1, :, None]
        shape = (len(layout.used), 2, layout.batch, layout.heads, capacity, layout.width)
        self.states = torch.empty(shape, dtype=layout.dtype, device=layout.device)
        ones = self.states.new_ones(layout.batch, 1, layout.width)
        shared = self.starts, self.ends, (ones, torch.zeros_like(ones))
        layers = zip(layout.used, self.states, layout.windows, strict=True)
        self._used = {at: Layer(states, window, *shared) for at, states, window in layers}
        super().__init__(layers=[self._used.get(at) or StaticLayer(capacity) for at in range(layout.layers)])

    def store_newest(self) -> None:
        newest = [each for layer in self._used.values() for each in layer.newest or ()]
        self.states.flatten(0, 1).index_copy_(3, self.ends[:1], torch.stack(newest).unsqueeze(3))
        self._counters += 1
        for layer in self._used.values():
            layer.newest = None

    def take(self, source: Any, starts: Tensor, positions: Tensor, length: int) -> None:
        """The first `length` tokens of a cache, whose sliding layers may hold only the last of them."""
        for at, layer in self._used.items():
            for ours, theirs in ((layer.keys, source.layers[at].keys), (layer.values, source.layers[at].values)):
                ours[:, :, max(0, length - theirs.shape[2]) : length] = theirs[:, :, :length]
        self.starts.copy_(starts)
        self.positions.copy_(positions)
        self.ends.fill_(length)

    def append_to(self, target: Any, first: int, last: int) -> None:
        for at, layer in self._used.items():
            target.layers[at].update(layer.keys[:, :, first:last], layer.values[:, :, first:last])
