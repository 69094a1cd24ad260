"""What a patch did."""

from collections import defaultdict
from dataclasses import dataclass, field

from popcorn import PopcornError


class UnsupportedModelError(PopcornError, TypeError, ValueError):
    """The model is of an architecture that `patch` does not know."""


@dataclass(frozen=True)
class PatchReport:
    """By switch: `replaced` lists the modules' names, and `left` maps each other module's name to the reason."""

    architecture: str
    replaced: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, dict[str, str]] = field(default_factory=dict)

    def __repr__(self) -> str:
        rows = [(switch, f"replaced {_some(names)}") for switch, names in self.replaced.items()]
        for switch, reasons in self.left.items():
            by_reason = defaultdict(list)
            for name, reason in reasons.items():
                by_reason[reason].append(name)
            rows += [(switch, f"left {_some(names)}: {reason}") for reason, names in by_reason.items()]
        lines = [f"  {switch:<21}{text}" for switch, text in sorted(rows, key=lambda row: row[0])]
        return "\n".join([f"popcorn patch of {self.architecture}", *lines])


def _some(names: list[str]) -> str:
    return (names[0] or "the model") + (f" and {len(names) - 1} more" if len(names) > 1 else "")
