"""What a ranking minimises."""

import math
import numbers
from typing import NamedTuple

from popcorn.errors import ArgumentError

NEAR_TIE = 1.03


class Objective(NamedTuple):
    """The least memory among the implementations that cost at most `slowdown` times the fastest."""

    name: str = "time"
    slowdown: float = NEAR_TIE

    @staticmethod
    def of(name: str, slowdown: float | None = None) -> "Objective":
        if name not in ("time", "memory"):
            raise ArgumentError(f"objective: expected 'time' or 'memory', got {name!r}")
        if slowdown is None:
            return Objective(name, NEAR_TIE if name == "time" else math.inf)
        if name == "time":
            raise ArgumentError("objective: a slowdown goes with 'memory', not with 'time'")
        if isinstance(slowdown, bool) or not (isinstance(slowdown, numbers.Real) and float(slowdown) >= 1):
            expected = "a factor of at least 1, like 1.1 for 10% more time"
            raise ArgumentError(f"objective: argument 'slowdown': expected {expected}, got {slowdown!r}")
        return Objective(name, float(slowdown))

    @staticmethod
    def parse(text: str) -> "Objective":
        name, colon, factor = (part.strip() for part in text.lower().partition(":"))
        try:
            return Objective.of(name, float(factor) if colon else None)
        except ValueError:
            raise ArgumentError(f"expected time, memory, or memory:FACTOR like memory:1.1, got {text!r}") from None

    def __str__(self) -> str:
        return self.name if self.name == "time" or self.slowdown == math.inf else f"{self.name}:{self.slowdown!r}"


class Criteria(NamedTuple):
    """With `lean`, the reference is the last resort, compiled or not, because it builds the op's large temporary.

    `deterministic` admits only what was seen to repeat bit for bit.
    """

    objective: Objective = Objective()
    compiled: bool = False
    lean: bool = False
    deterministic: bool = False
