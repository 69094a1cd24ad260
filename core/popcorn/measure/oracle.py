"""What a trial should give, according to the reference."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.declare.case import dtype_named
from popcorn.declare.spec import OpSpec
from popcorn.evidence.record import Deviation
from popcorn.measure import deviation
from popcorn.measure.deviation import Errors
from popcorn.measure.faults import describe, is_out_of_memory, is_sticky
from popcorn.measure.memo import Memo
from popcorn.measure.probe import Probe
from popcorn.measure.run import Run, aliases
from popcorn.measure.trial import (
    Breach,
    Mismatch,
    Trial,
    Unjudgeable,
    as_outputs,
    gaps_in,
    gradient_name,
    output_name,
    random_like,
)

Results = dict[str, Tensor | None]
Gradients = Sequence[Tensor | None]
_MEASURES = ("error over the whole tensor", "error at the worst element", "uniform bias")


class _Promised(NamedTuple):
    shape: list[int]
    dtype: torch.dtype
    differentiable: bool


class Oracle:
    def __init__(self, spec: OpSpec, trial: Trial, probe: Probe, memo: Memo | None = None) -> None:
        self.spec, self.trial, self.probe, self._memo = spec, trial, probe, memo
        self.arguments = probe.arguments(trial.arguments)
        self.deviations: list[Deviation] = []
        self.too_noisy: list[str] = []
        tensors, outputs = self._forward(lambda tensor: tensor, self.trial.modes())
        self.aliases = aliases(outputs, tensors)
        self.promised = [_Promised(probe.full_shape(o, at), o.dtype, o.requires_grad) for at, o in enumerate(outputs)]
        dtypes = [tensor.dtype for tensor in (*tensors.values(), *outputs) if tensor.is_floating_point()]
        if trial.autocast and spec.follows_autocast:
            dtypes.append(dtype_named(trial.autocast))
        self.unit = max(map(deviation.roundoff, dtypes), default=0.0)

    def check_form(self, run: Run) -> None:
        if len(run.outputs) != len(self.promised):
            raise Breach(f"it returns {len(run.outputs)} tensors, not {len(self.promised)}")
        if run.gaps != self.gaps:
            raise Breach(f"it returns None at positions {list(run.gaps)}, not {list(self.gaps)}")
        for position, (output, promised) in enumerate(zip(run.outputs, self.promised, strict=True)):
            got = f"{output.dtype} {list(output.shape)} on {output.device}"
            if got != (wanted := f"{promised.dtype} {promised.shape} on {self.trial.device}"):
                raise Breach(f"{output_name(position, len(run.outputs))} is {got}, not {wanted}")
        for name, owner in sorted(aliases(run.outputs, run.tensors) - self.aliases):
            raise Breach(f"{name} shares memory with {owner}")

    def upstream(self, outputs: tuple[Tensor, ...], seed: int = 0) -> list[Tensor | None]:
        return [
            self.trial.upstream(self.probe.upstream(random_like(output, 2 * at + 97 * seed), at), at)
            if promised.differentiable
            else None
            for at, (output, promised) in enumerate(zip(outputs, self.promised, strict=True))
        ]

    def compare(self, outputs: tuple[Tensor, ...], gradients: Results, upstream: Gradients) -> None:
        """Raises Mismatch. The reference's own error is measured only if the floor alone does not admit a tensor."""
        got = self.probe.results(outputs, gradients)
        upstream = [None if g is None else self.probe.output(g, at) for at, g in enumerate(upstream)]
        truths = self._recall("truth", Tensor.double, upstream, precise=True)
        yardsticks: list[Results] = []
        for name, value in got.items():
            truth = truths[name]
            if value is None or truth is None:
                self._compare_missing(name, value, truth)
            elif not value.is_floating_point():
                if not torch.equal(value, truth):
                    raise Mismatch(f"{name} differs from the reference's")
            elif name in gradients and self._cancels(value, truth, [truths[other] for other in gradients]):
                continue
            elif not self._within_budget(name, value, truth, name not in gradients, []):
                yardsticks = yardsticks or [
                    self._recall("own", lambda tensor: tensor, upstream, precise=False),
                    self._recall("nudged", self._nudged, upstream, precise=True),
                ]
                others = [other for results in yardsticks if (other := results[name]) is not None]
                self._within_budget(name, value, truth, name not in gradients, others)

    @staticmethod
    def _compare_missing(name: str, value: Tensor | None, truth: Tensor | None) -> None:
        present = truth if value is None else value
        if present is not None and present.any():
            raise Mismatch(f"{name} is missing" if value is None else f"{name} should be zero")

    def _cancels(self, value: Tensor, truth: Tensor, gradients: Gradients) -> bool:
        """Softmax over one key has gradients that cancel to exactly zero, which has no size to hold an error to.
        Such a gradient may keep an accumulator's rounding of the call's other gradients.
        """
        if truth.numel() == 0 or truth.any():
            return False
        largest = max(float(each.abs().max()) for each in gradients if each is not None and each.numel())
        return math.isfinite(largest) and float(value.abs().max()) <= deviation.summing_error(self.unit) * largest

    def _within_budget(self, name: str, value: Tensor, truth: Tensor, is_output: bool, others: list[Tensor]) -> bool:
        """With `others` (the reference's result, then the nudged truth) the answer is final, and False raises."""
        care = own = None
        if others:
            # Where the reference overflows at this dtype, so may an implementation.
            care = others[0].isfinite() == truth.isfinite()
            errors = [deviation.distance(other, truth, value.dtype, False, care).errors for other in others]
            own = Errors(*map(max, zip(*errors, strict=True)))
        found = deviation.distance(value, truth, value.dtype, is_output, care)
        slack = self.spec.slack[0] if self.spec.slack else 1.0
        allowed = deviation.budget(self.unit, found.independent_rows, own, slack, self.trial.extreme)
        within = all(error <= limit for error, limit in zip(found.errors, allowed, strict=True))
        if not others and (found.wrong_nonfinite or not within):
            return False
        if found.wrong_nonfinite:
            raise Mismatch(f"{name} has {found.wrong_nonfinite} elements where NaN or inf disagrees with the truth")
        if allowed.whole >= deviation.LOOSEST_BUDGET:
            self.too_noisy.append(name)
            return True
        measures = [each for each in zip(_MEASURES, found.errors, allowed, strict=True) if each[2] < math.inf]
        closest = Deviation(name, self.trial.name, *max(measures, key=lambda measure: measure[1] / measure[2]))
        self.deviations.append(closest)
        if not within:
            raise Mismatch(f"{name} is wrong: {closest.measure} {closest.error:.3g}, budget {closest.budget:.3g}")
        return True

    def _nudged(self, tensor: Tensor) -> Tensor:
        """Moved by one rounding of an accumulator: what that changes in the truth, no kernel can be blamed for."""
        wide = tensor.double()
        step = deviation.accumulator_roundoff(self.unit)
        return wide * random_like(wide, wide.numel()).clamp_(-2, 2).mul_(step).add_(1)

    def _forward(self, convert: Any, modes: Any) -> tuple[dict[str, Tensor], tuple[Tensor, ...]]:
        tensors = {}
        for name, tensor in self.arguments.items():
            if isinstance(tensor, Tensor):
                tensor = convert(tensor.detach()) if tensor.is_floating_point() else tensor
                tensors[name] = tensor.requires_grad_(name in self.trial.trainable)
        with _blaming_the_reference(), modes:
            result = self.spec.call(self.spec.reference, self.arguments | tensors)
        outputs, self.gaps = as_outputs(result), gaps_in(result)
        if not outputs or not all(isinstance(output, Tensor) for output in outputs):
            raise Unjudgeable("the reference must return a tensor or a tuple of tensors")
        return tensors, outputs

    def _recall(self, what: str, convert: Any, upstream: Gradients, precise: bool) -> Results:
        if self._memo is None:
            return self._evaluate(convert, upstream, precise)
        trial, inputs = self.trial, [*self.arguments.values(), *upstream]
        key = (what, trial.name, trial.trainable, trial.autocast, trial.grad_enabled)
        results: Results = self._memo.recall(key, inputs, lambda: self._evaluate(convert, upstream, precise))
        return results

    def _evaluate(self, convert: Any, upstream: Gradients, precise: bool) -> Results:
        modes = torch.set_grad_enabled(self.trial.grad_enabled) if precise else self.trial.modes()
        tensors, outputs = self._forward(convert, modes)
        results: Results = {output_name(at, len(outputs)): output.detach() for at, output in enumerate(outputs)}
        used = {at: convert(g).to(outputs[at].dtype) for at, g in enumerate(upstream) if g is not None}
        if used:
            leaves = [tensors[name] for name in self.trial.trainable]
            with _blaming_the_reference():
                gradients = torch.autograd.grad(
                    [outputs[at] for at in used], leaves, [*used.values()], allow_unused=True
                )
            results |= zip(map(gradient_name, self.trial.trainable), gradients, strict=True)
        return results


@contextlib.contextmanager
def _blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or is_sticky(error):
            raise
        raise Unjudgeable(f"the reference raises {describe(error)}") from error
