"""Makes an activation checkpoint's recomputation run what its forward ran.

torch hands the tensors that the recomputation saves to the first forward's backward. Had dispatch chosen otherwise in
between, one kernel would read another's saved tensors.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

# Takes `ignore_is_tracing`, and gives the innermost pack and unpack hooks. Old releases of torch cannot say.
active_hooks: Any = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda ignore_is_tracing: None)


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
    pack = active_hooks(True)[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    # Each pass has a pack hook of its own, which closes over the frame that the passes share.
    if "_popcorn_region" not in vars(pack):
        hook = inspect.unwrap(pack)
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        replaying = "target_frame_ref" in cells
        cell = cells.get("target_frame_ref") or cells.get("frame")
        frame: Any = cell and (cell.cell_contents() if replaying else cell.cell_contents)
        pack._popcorn_region = frame and Region(frame.__dict__.setdefault("_popcorn_turns", []), replaying)
    region: Region | None = pack._popcorn_region
    return region
