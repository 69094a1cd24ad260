"""Lets a layer fuse its last residual add into the next layer's first norm, for one call of the base model."""

from typing import Any

from torch import Tensor

# The keyword under which the base model hands it down.
RELAY = "popcorn_relay"


class Relay:
    """A layer still returns its hidden states. Their norm waits here, and is used if the same tensor arrives."""

    def __init__(self, norm_after: dict[Any, Any]) -> None:
        self.norm_after = norm_after
        self._waiting: tuple[Any, Tensor, Tensor] | None = None

    def leave(self, norm: Any, hidden: Tensor, normed: Tensor) -> None:
        self._waiting = norm, hidden, normed

    def collect(self, norm: Any, hidden: Tensor) -> Tensor | None:
        waiting, self._waiting = self._waiting, None
        return waiting[2] if waiting and waiting[0] is norm and waiting[1] is hidden else None
