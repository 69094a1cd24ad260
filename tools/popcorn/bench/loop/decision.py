"""Whether a candidate is faster than the incumbent by more than the noise."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

ROUNDS = 16
# An equal candidate wins 14 or more of 16 rounds once in 478 tries.
ROUNDS_IT_MAY_LOSE = 2
# Rounds cannot show a bias that lasts for a whole process, such as where code lies in memory.
LEAST_GAIN = 1.02


class Laps(NamedTuple):
    """One case's cost for each side in each round. `calls` is its count in the workload, if there is one."""

    case: str
    incumbent: str
    calls: int | None
    incumbent_us: Sequence[float]
    candidate_us: Sequence[float]

    @property
    def weight(self) -> float:
        """Without a workload, small and large cases count alike."""
        return self.calls or 1 / statistics.median(self.incumbent_us)


class Comparison(NamedTuple):
    """`speedup` is the median round's. `noise` is how far below it the third worst round lies."""

    speedup: float
    noise: float

    @property
    def wins(self) -> bool:
        return self.speedup - self.noise > LEAST_GAIN


def compare(cases: Sequence[Laps]) -> Comparison:
    ratios = sorted(
        sum(each.weight * each.incumbent_us[lap] for each in cases)
        / sum(each.weight * each.candidate_us[lap] for each in cases)
        for lap in range(ROUNDS)
    )
    speedup = statistics.median(ratios)
    return Comparison(speedup, speedup - ratios[ROUNDS_IT_MAY_LOSE])
