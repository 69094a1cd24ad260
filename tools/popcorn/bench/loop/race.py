"""Times two implementations in alternating turns, on the same memory."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from popcorn.bench.loop.child import Announce
from popcorn.bench.loop.contenders import Contender
from popcorn.bench.loop.decision import ROUNDS
from popcorn.declare.case import Case
from popcorn.declare.samples import draw
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.evidence.record import Timing
from popcorn.measure.timer import Step, time_step
from popcorn.measure.trial import neutral_modes

# More than the timer's calls in one turn.
_WINDOWS = 256
# In elements. Every window is as well aligned as a fresh tensor.
_SHIFT = 256


class FreshStep(Step):
    """No two calls get the same values, so a remembered result wins nothing.

    One input is a window that slides along a buffer, which costs no copy. The buffer's end is drawn again each turn.
    """

    def __init__(self, spec: OpSpec, function: Callable[..., Any], case: Case, arguments: Arguments) -> None:
        super().__init__(spec, function, case, arguments)
        varied = max(spec.present(case), key=lambda param: (param.name in spec.positional, param.floating))
        original = self.args[spec.positional.index(varied.name)]
        size = original.numel()
        buffer = torch.cat([original.detach().flatten(), original.new_empty(_WINDOWS * _SHIFT)])
        self._values, self._end = buffer[:size], buffer[size:]
        self._generator = torch.Generator(self.device).manual_seed(0)
        calls = []
        for start in range(_SHIFT, len(self._end) + 1, _SHIFT):
            window = buffer[start : start + size].view(original.shape).detach().requires_grad_(original.requires_grad)
            args, leaves = ([window if each is original else each for each in old] for old in (self.args, self.leaves))
            calls.append((tuple(args), leaves))
        self._calls = itertools.cycle(calls)

    def begin_turn(self, function: Callable[..., Any]) -> None:
        self._function = function
        picks = torch.randint(len(self._values), self._end.shape, generator=self._generator, device=self.device)
        self._end.copy_(self._values[picks])

    def __call__(self) -> None:
        self.args, self.leaves = next(self._calls)
        super().__call__()


def race(
    spec: OpSpec, case: Case, device: torch.device, incumbent: Contender, candidate: Contender, announce: Announce
) -> tuple[list[Timing], list[Timing]]:
    """Each side's timing in each round. They take turns to go first, and a first round only warms up."""
    theirs: list[Timing] = []
    ours: list[Timing] = []
    with neutral_modes(device):
        announce(f"running the incumbent, {incumbent.label}, at {case}", False)
        with incumbent.active():
            step = FreshStep(spec, incumbent.impl.load(), case, draw(spec, case, device))
        sides = [(incumbent, theirs), (candidate, ours)]
        for _ in range(1 + ROUNDS):
            for side, timings in sides:
                announce(f"timing {side.label} at {case}", side is candidate)
                with side.active():
                    step.begin_turn(side.impl.load())
                    timings.append(time_step(step))
            sides.reverse()
    return theirs[1:], ours[1:]
