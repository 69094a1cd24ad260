"""Makes an activation checkpoint's recomputation run what its forward ran.

torch hands the tensors that the recomputation saves to the first forward's backward. Had dispatch chosen otherwise in
between, one kernel would read another's saved tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from popcorn.torch_private import checkpoint_frame, saving_hooks


@dataclass
class Turn:
    op: str
    run: Callable[..., Any] | None = None


class Region:
    """One pass through a checkpointed function."""

    def __init__(self, turns: list[Turn], replaying: bool) -> None:
        self._turns, self._upcoming, self.replaying = turns, iter(turns), replaying

    def turn(self, op: str) -> Turn:
        if self.replaying:
            turn = next(self._upcoming, None)
            return turn if turn is not None and turn.op == op else Turn(op)
        self._turns.append(turn := Turn(op))
        return turn


def current_region() -> Region | None:
    pack = saving_hooks(True)[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    if "_popcorn_region" not in vars(pack):
        frame, replaying = checkpoint_frame(pack)
        pack._popcorn_region = frame and Region(frame.__dict__.setdefault("_popcorn_turns", []), replaying)
    region: Region | None = pack._popcorn_region
    return region
