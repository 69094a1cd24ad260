"""An op's declaration with its implementations: the thing that evidence is about."""

import functools
import time
from dataclasses import replace

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import HUGE, Arguments, OpSpec
from popcorn.dispatch.implementation import Implementation, offered
from popcorn.errors import DispatchError
from popcorn.evidence.cache import Entry
from popcorn.evidence.environment import environment_of
from popcorn.evidence.live_fingerprint import LiveFingerprint
from popcorn.evidence.record import JUDGE_VERSION, Fingerprints, Record, Size, Status
from popcorn.measure.memo import Memo


def size_of(spec: OpSpec, case: Case) -> Size:
    counts = spec.element_counts(case)
    return Size(spec.shape_class(case.dims), spec.tokens(case.dims), sum(counts), max(counts) > HUGE)


class Subject:
    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec
        self.built_in = str(getattr(spec.reference, "__module__", "")).startswith("popcorn.kernels.")
        # A user's file may be edited while the process runs, so it is read now; the package's own can wait.
        self._reference = None if self.built_in else self._read_reference()

    def _read_reference(self) -> LiveFingerprint:
        spec = self.spec
        judged_by = ([param.domain for param in spec.tensors], [option.role for option in spec.options])
        return LiveFingerprint(spec.reference, judged_by, spec.hard_values, spec.follows_autocast, spec.slack)

    @functools.cached_property
    def reference_fingerprint(self) -> str:
        return (self._reference or self._read_reference()).value

    @functools.cached_property
    def implementations(self) -> dict[str, Implementation]:
        return {impl.name: impl for impl in offered(self.spec, self.built_in)}

    def add(self, impl: Implementation) -> None:
        # Replaced whole, because another thread may be walking it.
        self.implementations = self.implementations | {impl.name: impl}

    def named(self, name: str) -> Implementation:
        if not isinstance(name, str) or name not in self.implementations:
            known = ", ".join(self.implementations)
            raise DispatchError(f"{self.spec.name} has no backend {name!r}: it has {known}")
        return self.implementations[name]

    def staleness(self, evidence: Record | Entry) -> str | None:
        """Why this evidence no longer counts. An implementation that is not loaded cannot be shown to have changed."""
        prints, impl = evidence.fingerprints, self.implementations.get(evidence.impl)
        if prints.judge != JUDGE_VERSION:
            return "the judge changed"
        if prints.reference != self.reference_fingerprint:
            return "the reference changed"
        if impl is not None and prints.impl != impl.fingerprint:
            return "the implementation changed"
        if impl is not None and not impl.accepts_library(evidence.library):
            return f"version {evidence.library} of its library is not supported"
        return None

    def record(self, impl: Implementation, case: Case, device: torch.device, status: Status, reason: str) -> Record:
        return Record(
            op=self.spec.name,
            impl=impl.name,
            case=case,
            kind=self.spec.kind(case),
            size=size_of(self.spec, case),
            environment=environment_of(device),
            library=impl.library,
            fingerprints=Fingerprints(self.reference_fingerprint, impl.fingerprint),
            created_ns=time.time_ns(),
            status=status,
            reason=reason,
        )

    def check(
        self,
        impl: Implementation,
        case: Case,
        arguments: Arguments,
        device: torch.device,
        thorough: bool,
        memo: Memo | None = None,
    ) -> Record:
        from popcorn.measure.judge import judge

        verdict = judge(self.spec, impl.load(), case, arguments, device, thorough, memo)
        record = self.record(impl, case, device, verdict.status, verdict.reason)
        found = {"breach": verdict.breach, "deviations": verdict.deviations, "first_call_s": verdict.first_call_s}
        return replace(record, thorough=thorough, **found)  # type: ignore[arg-type]

    def time(self, passed: Record, arguments: Arguments, device: torch.device) -> Record:
        """The same record with its timing; or, if timing fails, a new record of that."""
        from popcorn.measure.faults import describe, is_out_of_memory
        from popcorn.measure.timer import time_case

        impl = self.named(passed.impl)
        try:
            return replace(passed, timing=time_case(self.spec, impl.load(), passed.case, arguments, device))
        except Exception as error:
            status: Status = "oom" if is_out_of_memory(error) else "crash"
            return self.record(impl, passed.case, device, status, f"while timing: {describe(error)}")
