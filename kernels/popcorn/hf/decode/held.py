"""What a model keeps between two calls of `generate`. It lies beside the model, so copies and pickles start afresh."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from popcorn.errors import FallbackWarning
from popcorn.hf.report import PatchReport
from popcorn.notices import warn_once

SWITCH = "cuda_graphs"


class Uncapturable(Exception):
    """Its message is the reason that the report gives."""


class NotNow(Uncapturable):
    """The next call tries again."""


@dataclass
class Held:
    """`step` is the recorded step, or `refusal` why there is none, for as long as `key` describes the call.

    `lanes` are kept by device, since cuBLAS holds a workspace for each stream that it has met.
    """

    report: PatchReport | None = None
    key: Any = None
    step: Any = None
    refusal: str | None = None
    lanes: dict[Any, Any] = field(default_factory=dict)
    in_use: threading.Lock = field(default_factory=threading.Lock)

    def note(self, reason: str | None) -> None:
        """Why the latest call was not captured, if it was not."""
        if reason:
            warn_once(FallbackWarning, f"generate runs without CUDA graphs: {reason}")
        if self.report:
            reasons = self.report.left.pop(SWITCH, {}) | {"generate": reason or ""}
            if reasons := {name: each for name, each in reasons.items() if each}:
                self.report.left[SWITCH] = reasons


HELD: weakref.WeakKeyDictionary[Any, Held] = weakref.WeakKeyDictionary()
