"""An op's declaration with its implementations: the thing that evidence is about."""

import contextlib
import functools
import time
from dataclasses import replace

import torch

from popcorn.declare.case import Case
from popcorn.declare.kinds import read_kind
from popcorn.declare.messages import nearest, shortened
from popcorn.declare.spec import Arguments, Dims, OpSpec
from popcorn.errors import DispatchError
from popcorn.evidence.cache import Entry
from popcorn.evidence.environment import environment_of
from popcorn.evidence.findings import Evidence, Stored
from popcorn.evidence.fingerprints.fingerprint import of_reference
from popcorn.evidence.index import Entries, Lookup
from popcorn.evidence.position import size_of
from popcorn.evidence.record import FAILURES, JUDGE_VERSION, REFERENCE, Fingerprints, Record, Status
from popcorn.implementations.implementation import Implementation, offered
from popcorn.measure.faults import describe, is_out_of_memory
from popcorn.measure.memo import Memo


class OpDefinition:
    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec
        self.built_in = str(getattr(spec.reference, "__module__", "")).startswith("popcorn.kernels.")
        self.code = of_reference(spec, self.built_in)

    @property
    def reference_fingerprint(self) -> str:
        return self.code.value

    @functools.cached_property
    def implementations(self) -> dict[str, Implementation]:
        return {impl.name: impl for impl in offered(self.spec, self.built_in)}

    def add(self, impl: Implementation) -> None:
        # Replaced whole, because another thread may be walking it.
        self.implementations = self.implementations | {impl.name: impl}

    def named(self, name: str) -> Implementation:
        if not isinstance(name, str) or name not in self.implementations:
            remedy = nearest(name, self.implementations) or f"it has {', '.join(self.implementations)}"
            raise DispatchError(f"{self.spec.name} has no backend {shortened(repr(name))}: {remedy}")
        return self.implementations[name]

    def staleness(self, evidence: Record | Entry) -> str | None:
        """What has changed since it was measured. An implementation that is not loaded shows no change."""
        prints, impl = evidence.fingerprints, self.implementations.get(evidence.impl)
        if prints.judge != JUDGE_VERSION:
            return "the judge changed"
        if not self.code.matches(prints.reference):
            return "the reference changed"
        if impl is not None and not impl.code.matches(prints.impl):
            return "the implementation changed"
        if impl is not None and not impl.accepts_library(evidence.library):
            return f"version {evidence.library} of its library is not supported"
        return None

    def takes(self, name: str, kind: str, dims: Dims) -> bool:
        """Whether a stored case could be measured again."""
        impl, case = self.implementations.get(name), read_kind(kind).case(self.spec, dims)
        return impl is not None and case is not None and not impl.limit_refusals(case)

    def evidence_from(self, entries: Entries) -> Lookup:
        """An implementation is fingerprinted only once its evidence is asked for."""

        @functools.cache
        def evidence(name: str) -> Evidence:
            stored = [Stored(entry, origin, self.staleness(entry)) for entry, origin in entries if entry.impl == name]
            impl, baseline = self.implementations.get(name), None if name == REFERENCE else evidence(REFERENCE)
            if impl is None:
                return Evidence(self.spec, stored, baseline=baseline)
            # A failure could never be overturned at a case that a new limit refuses.
            old_failures = (each for each in stored if each.stale and each.entry.status in FAILURES)
            moot = [each for each in old_failures if not self.takes(name, each.entry.kind, each.entry.dims)]
            stored = [each for each in stored if each not in moot]
            return Evidence(self.spec, stored, impl.library, impl.caution, baseline, impl.wraps_library)

        return evidence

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
        """Judges what eager code runs and, in a thorough check, what compiled code does."""
        from popcorn.measure.joining import joined
        from popcorn.measure.judge import judge
        from popcorn.measure.repetition import repeats

        spec, trial = self.spec, (case, arguments, device)
        verdict = judge(spec, impl.load(), *trial, thorough, memo)
        if verdict.status == "pass" and thorough and case.grad and (split := impl.load_split()):
            compiled = judge(spec, joined(spec, split), *trial, False, memo)
            if compiled.status != "pass":
                verdict = replace(compiled, reason=f"in compiled code: {compiled.reason}")
        record = self.record(impl, case, device, verdict.status, verdict.reason)
        found = {"breach": verdict.breach, "deviations": verdict.deviations, "first_call_s": verdict.first_call_s}
        if verdict.status == "pass" and impl.name != REFERENCE and not record.size.huge:
            # The verdict stands even if there is no room for two sets of results.
            with contextlib.suppress(torch.OutOfMemoryError):
                found["repeats"] = repeats(spec, impl.load(), *trial)
        return replace(record, thorough=thorough, **found)  # type: ignore[arg-type]

    def time(self, passed: Record, arguments: Arguments, device: torch.device) -> Record:
        """The same record with its timing; or, if timing fails, a new record of that."""
        from popcorn.measure.timer import time_case

        impl = self.named(passed.impl)
        try:
            return replace(passed, timing=time_case(self.spec, impl.load(), passed.case, arguments, device))
        except Exception as error:
            status: Status = "oom" if is_out_of_memory(error) else "crash"
            return self.record(impl, passed.case, device, status, f"while timing: {describe(error)}")
