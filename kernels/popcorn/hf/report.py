"""What a patch did."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from popcorn import Explanation, PopcornError
from popcorn.evidence.record import REFERENCE
from popcorn.hf.outlook import Widths, choices


class UnsupportedModelError(PopcornError, TypeError, ValueError):
    """No rule recognises anything in the model."""


@dataclass(frozen=True)
class PatchReport:
    """By switch: `replaced` lists the modules' names, and `left` maps each other module's name to the reason.

    `unrecognised` lists by class the modules that no rule is for. `options` has by op the model's own options, with
    True for an optional tensor that it has.
    """

    architecture: str
    replaced: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, dict[str, str]] = field(default_factory=dict)
    widths: Widths | None = None
    unrecognised: dict[str, list[str]] = field(default_factory=dict)
    mixer_ops: set[str] = field(default_factory=set)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    decoding_ops: set[str] = field(default_factory=set)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A report that was pickled before a field existed gets that field's default."""
        vars(self).update(vars(PatchReport(state["architecture"])) | state)

    @property
    def runs(self) -> dict[str, str]:
        """By op, what a usual training step would run here now. "torch" is the reference.

        A kernel that has yet to be checked on this GPU counts as passing.
        """
        return {op: each.nominee or each.backend for op, each in self._choices().items()}

    @property
    def decodes(self) -> dict[str, str]:
        """The same, for a captured step of one sequence. It is empty without `cuda_graphs`."""
        return {op: each.nominee or each.backend for op, each in self._decoding_choices().items()}

    def _decoding_choices(self) -> dict[str, Explanation]:
        options = {name: value for name, value in self.options.get("attn", {}).items() if name != "causal"}
        return choices(self.widths, self.decoding_ops, {"decode_attn": options}) if self.widths else {}

    def _choices(self) -> dict[str, Explanation]:
        return choices(self.widths, [*self.replaced, *self.mixer_ops], self.options) if self.widths else {}

    def __repr__(self) -> str:
        replaced = [f"replaced: {', '.join(sorted(self.replaced))}"] if self.replaced else []
        return "\n  ".join([f"popcorn patch of {self.architecture}", *replaced, *self._left(), *self._runs()])

    def _left(self) -> Iterator[str]:
        by_reason: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for switch, reasons in sorted(self.left.items()):
            for name, reason in reasons.items():
                by_reason[reason][switch].append(name)
        for reason, switches in by_reason.items():
            modules = list(dict.fromkeys(name for names in switches.values() for name in names))
            yield f"left {', '.join(switches)} in {_some(modules)}: {reason}"
        if self.unrecognised:
            yield f"no rule is for {_some(list(self.unrecognised), 4)}"

    def _runs(self) -> Iterator[str]:
        training, decoding = self._choices(), self._decoding_choices()
        if training:
            yield f"training on {self.widths}, runs"
            yield from _by_choice(training)
        if self.widths and decoding:
            on_gpu = self.widths.place().type == "cuda"
            yield f"decoding one sequence{'' if on_gpu else ', which is captured only on a CUDA GPU,'} runs"
            yield from _by_choice(decoding)
        if any(each.nominee for each in (training | decoding).values()):
            yield "* once it has passed a check on this GPU, which the first step waits for"
        if training and training.keys() == _without_kernel(training):
            yield "no kernel is chosen here: `popcorn.tune(trainer)` checks and times them on your own training step"
        if ops := " ".join(sorted(_without_kernel(decoding))):
            yield f"on a GPU, `popcorn fill {ops}` checks and times the kernels for decoding in bf16 and fp16"


def _without_kernel(explained: dict[str, Explanation]) -> set[str]:
    return {op for op, each in explained.items() if (each.nominee or each.backend) == REFERENCE}


def _by_choice(explained: dict[str, Explanation]) -> Iterator[str]:
    by_choice = defaultdict(list)
    for op, each in sorted(explained.items()):
        by_choice[each.nominee or each.backend].append(op + "*" * bool(each.nominee))
    for choice, ops in sorted(by_choice.items(), key=lambda each: each[0] == REFERENCE):
        yield f"  {'the torch reference' if choice == REFERENCE else f'{choice} kernels'}: {', '.join(ops)}"


def _some(names: list[str], most: int = 1) -> str:
    return (", ".join(names[:most]) or "the model") + (f" and {len(names) - most} more" if len(names) > most else "")
