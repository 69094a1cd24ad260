"""Decides whether an implementation matches the reference on one case."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from popcorn.declare.case import Case
from popcorn.declare.samples import resize
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.evidence.record import Deviation, Status, scrub
from popcorn.measure.faults import describe, is_out_of_memory
from popcorn.measure.hazards import hazards, other_values
from popcorn.measure.memo import Memo
from popcorn.measure.oracle import Oracle
from popcorn.measure.probe import Probe
from popcorn.measure.run import Guarded, Run, same_bits
from popcorn.measure.trial import Breach, Mismatch, Trial, Unjudgeable, neutral_modes, output_name

# Hazards of a larger case are tried on its first rows.
HAZARD_ELEMENTS = 2**22


@dataclass(frozen=True)
class Verdict:
    status: Status
    reason: str = ""
    breach: bool = False
    deviations: tuple[Deviation, ...] = ()
    first_call_s: float | None = None


def judge(
    spec: OpSpec,
    function: Callable[..., Any],
    case: Case,
    arguments: Arguments,
    device: torch.device,
    thorough: bool,
    memo: Memo | None = None,
) -> Verdict:
    """Never raises for the implementation's faults, and never changes `arguments`. A `memo` serves one op."""
    hearing = _Hearing(spec, function, case, device, memo)
    status: Status = "pass"
    reason, breach = "", False
    try:
        with neutral_modes(device):
            hearing.hear(arguments, thorough)
    except Unjudgeable as error:
        status, reason = "skip", str(error)
    except Mismatch as error:
        status, reason, breach = "fail", str(error), isinstance(error, Breach) or hearing.contract
    except Exception as error:
        status, reason = "oom" if is_out_of_memory(error) else "crash", describe(error)
    if reason and hearing.current:
        reason = f"{hearing.current}: {reason}"
    return Verdict(status, scrub(reason), breach, tuple(hearing.closest.values()), hearing.first_call_s)


def trainable_in(spec: OpSpec, case: Case) -> tuple[str, ...]:
    """A pass with gradients admits any choice of frozen inputs, so the judge starts from all that could train."""
    floats = [param for param in spec.present(case) if "float" in case.dtypes[param.name]]
    return tuple(p.name for p in floats if case.grad and (p.name in case.grad or not p.usually_frozen))


class _Hearing:
    def __init__(
        self, spec: OpSpec, function: Callable[..., Any], case: Case, device: torch.device, memo: Memo | None
    ) -> None:
        self.spec, self.function, self.case, self.device, self.memo = spec, function, case, device, memo
        self.current, self.contract = "", False
        self.closest: dict[str, Deviation] = {}
        self.first_call_s: float | None = None

    def hear(self, arguments: Arguments, thorough: bool) -> None:
        spec, case = self.spec, self.case
        arguments = {name: v.detach() if isinstance(v, Tensor) else v for name, v in arguments.items()}
        if any(isinstance(value, Tensor) and value.is_inference() for value in arguments.values()):
            arguments = {name: v.clone() if isinstance(v, Tensor) else v for name, v in arguments.items()}
        probe = Probe(spec, case, self.device)
        base = Trial("", probe.silence_other_rows(arguments), self.device, trainable_in(spec, case), case.autocast)
        oracle = self._try(base, probe)
        if oracle.too_noisy:
            raise Unjudgeable(f"the reference's own error in {oracle.too_noisy[0]} is too large to judge by")
        if not thorough:
            return
        outputs = len(oracle.promised)
        del oracle
        case = self._small_case()
        if case is not self.case:
            arguments = resize(spec, arguments, case.dims)
        base, probe = replace(base, arguments=arguments), Probe(spec, case, self.device, whole=True)
        self._repeat(base, probe)
        for trial in hazards(spec, case, base, outputs):
            try:
                self._try(trial, probe)
            except Unjudgeable:
                # A derived call may lie outside the op's domain. Then it is not a call that users can make.
                continue
            except Mismatch as error:
                only_layout = trial.contract and (trial.context, trial.stage) == (base.context, base.stage)
                if only_layout and not isinstance(error, Breach):
                    self._blame_the_values(trial, probe)
                raise

    def _blame_the_values(self, trial: Trial, probe: Probe) -> None:
        """Raises if the same numbers fail in a plain call too: that is a numeric failure, and no breach."""

        def upstream(gradient: Tensor, position: int) -> Tensor | None:
            sent = trial.upstream(gradient, position)
            return None if sent is None else sent.clone(memory_format=torch.contiguous_format)

        plain = Trial(trial.name, _dense(trial.arguments), self.device, trial.trainable, trial.autocast)
        self._try(replace(plain, upstream=upstream), probe)
        self.contract = True

    def _small_case(self) -> Case:
        spec, case = self.spec, self.case
        dim = spec.rows or next(iter(spec.lengths), None)
        excess = max(spec.element_counts(case)) / HAZARD_ELEMENTS
        if dim is None or excess <= 1 or case.dims[dim] <= 8:
            return case
        dims = spec.fitted(case.dims | {dim: max(8, int(case.dims[dim] / excess))})
        return case._replace(dims=dims) if all(rule.holds(dims) for rule in spec.rules) else case

    def _try(self, trial: Trial, probe: Probe) -> Oracle:
        self.current, self.contract = trial.name, trial.contract
        oracle = Oracle(self.spec, trial, probe, self.memo)
        started = time.perf_counter()
        with trial.context():
            run = Run(self.spec, self.function, trial)
            run.forward()
            oracle.check_form(run)
            upstream = oracle.upstream(run.outputs)
            gradients = run.backward(upstream)
        if self.first_call_s is None:
            self.first_call_s = time.perf_counter() - started
        outputs = run.outputs
        del run
        self._compare(oracle, outputs, gradients, upstream)
        return oracle

    def _repeat(self, base: Trial, probe: Probe) -> None:
        """Catches state that outlives a call: shared buffers, stashed tensors, cached results."""
        self.contract = True
        self.current = "two calls before one backward"
        first = replace(base, name=self.current, arguments=_dense(base.arguments))
        second = replace(first, arguments=other_values(self.spec, first.arguments))
        oracle, run = Oracle(self.spec, first, probe, self.memo), Run(self.spec, self.function, first)
        run.forward()
        kept = [output.detach().clone() for output in run.outputs]
        later = Run(self.spec, self.function, second)
        later.forward()
        if not all(map(same_bits, kept, run.outputs)):
            raise Breach("a later call overwrites an earlier output")
        upstreams = [oracle.upstream(run.outputs, seed) for seed in range(2)]
        gradients = run.backward(upstreams[0], retain=True)
        self._compare(oracle, run.outputs, gradients, upstreams[0])

        self.current = "a second backward"
        earlier = [(gradient, gradient.clone()) for gradient in gradients.values() if gradient is not None]
        self._compare(oracle, run.outputs, run.backward(upstreams[1]), upstreams[1])
        later.backward(upstreams[1])
        if not all(same_bits(*pair) for pair in earlier):
            raise Breach("it overwrites an earlier gradient")

        self.current = "inputs updated in place between calls"
        run = Run(self.spec, self.function, replace(second, trainable=()))
        run.forward()
        for name, guarded in run.inputs.items():
            guarded.overwrite(Guarded(name, first.arguments[name]))
        run.forward()
        self._compare(oracle, run.outputs, {}, [])

    def _compare(
        self, oracle: Oracle, outputs: tuple[Tensor, ...], gradients: dict[str, Any], upstream: list[Tensor | None]
    ) -> None:
        try:
            oracle.compare(outputs, gradients, upstream)
            named = {output_name(at, len(outputs)): output for at, output in enumerate(outputs)} | gradients
            for name, tensor in named.items():
                if self.spec.flaw_in and tensor is not None and (flaw := self.spec.flaw_in(tensor)):
                    raise Mismatch(f"{name} {flaw}")
        finally:
            for found in oracle.deviations:
                known = self.closest.get(found.tensor)
                if known is None or found.error / found.budget > known.error / known.budget:
                    self.closest[found.tensor] = found


def _dense(arguments: Arguments) -> Arguments:
    fresh = torch.contiguous_format
    return {name: v.clone(memory_format=fresh) if isinstance(v, Tensor) else v for name, v in arguments.items()}
