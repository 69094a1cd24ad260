"""Checks and times implementations inside the calling process, and stores what it finds."""

from collections.abc import Iterator

import torch

from popcorn.declare import samples
from popcorn.declare.case import Case
from popcorn.declare.plan import check_cases, plan
from popcorn.declare.spec import Arguments
from popcorn.errors import BackendUnavailableError, DispatchError
from popcorn.evidence.environment import environment_of
from popcorn.evidence.index import EvidenceIndex
from popcorn.evidence.record import REFERENCE, Record
from popcorn.implementations.backends import Refusal
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation
from popcorn.torch_private import deterministic


class InProcessChecks:
    def __init__(self, definition: OpDefinition, index: EvidenceIndex) -> None:
        self._definition, self._index, self._spec = definition, index, definition.spec

    def given(
        self, backend: str | None, case: Case, args: Arguments, device: torch.device, timed: bool
    ) -> list[Record]:
        if 0 in case.dims.values():
            raise DispatchError(f"{self._spec.name}: nothing to check, because the inputs are empty")
        impls = self._chosen(backend, case, device, timed)
        records = [self._examine(impl, case, args, device, True, timed) for impl in impls]
        if not timed and (other := self._another_length(case)):
            resized = samples.resize(self._spec, args, other.dims)
            takers = [impl for impl in impls if not impl.limit_refusals(other)]
            records += [self._examine(impl, other, resized, device, True, False) for impl in takers]
        return self._stored(records)

    def own(self, backend: str | None, device: torch.device, timed: bool) -> list[Record]:
        return self._stored(list(self._own(self._chosen(backend, None, device, timed), device, timed)))

    def ensure(
        self, backend: str | None, case: Case, args: Arguments, device: torch.device, timed: bool
    ) -> list[Record]:
        """Measures what has no record for this very case here."""
        impls = self.lacking(backend, case, device, timed)
        if records := [self._examine(impl, case, args, device, True, timed) for impl in impls]:
            self._index.add(records)
        return records

    def lacking(self, backend: str | None, case: Case, device: torch.device, timed: bool) -> list[Implementation]:
        pool = self._definition.implementations.values()
        wanted = [impl for impl in pool if impl.name in (backend, REFERENCE) or not (backend or impl.withheld())]
        takers = [impl for impl in wanted if (timed or impl.name != REFERENCE) and not impl.refusals(case, device)]
        return [impl for impl in takers if not self._has_record(impl, case, device, timed)]

    def _has_record(self, impl: Implementation, case: Case, device: torch.device, timed: bool) -> bool:
        kind, baseline = self._spec.kind(case), impl.name == REFERENCE
        findings = self._index.of(impl.name).on(environment_of(device)).fresh
        here = (each.entry for each in findings if not each.remoteness)
        needs_repeats = deterministic() and not baseline
        return any(
            entry.settles(thorough=not baseline, timed=timed)
            and not (needs_repeats and entry.status == "pass" and entry.repeats is None and not entry.size.huge)
            for entry in here
            if entry.kind == kind and entry.dims == case.dims
        )

    def _own(self, impls: list[Implementation], device: torch.device, timed: bool) -> Iterator[Record]:
        spec = self._spec
        items = [item for item in plan(spec, device.type) if item.timed] if timed else check_cases(spec, device.type)
        for item in items:
            takers = [impl for impl in impls if not impl.limit_refusals(item.case)]
            arguments = samples.draw(spec, item.case, device) if takers else {}
            for impl in takers:
                record = self._examine(impl, item.case, arguments, device, item.thorough, timed)
                # A derived case that the reference itself refuses is not one of the op's.
                if record.status != "skip" or item is items[0]:
                    yield record

    def _chosen(
        self, backend: str | None, case: Case | None, device: torch.device, timed: bool
    ) -> list[Implementation]:
        def refusals(impl: Implementation) -> list[Refusal]:
            found = impl.refusals(case, device) if case else [*filter(None, [impl.machine_refusal(device)])]
            return [*found, Refusal(reason)] if backend is None and (reason := impl.withheld()) else found

        definition = self._definition
        pool = [impl for impl in definition.implementations.values() if impl.name != REFERENCE]
        if backend is not None:
            pool = [definition.named(backend)]
            pool[0].refuse_if(refusals(pool[0]), self._spec.name)
            pool[0].load()
        chosen = [impl for impl in pool if not refusals(impl)]
        if timed and backend != REFERENCE:
            chosen.append(definition.named(REFERENCE))
        if not chosen:
            reasons = "".join(f"\n  {impl.name} {refusals(impl)[0].reason}" for impl in pool)
            raise DispatchError(f"{self._spec.name}: nothing to check, only the reference takes this call{reasons}")
        return chosen

    def _examine(
        self, impl: Implementation, case: Case, args: Arguments, device: torch.device, thorough: bool, timed: bool
    ) -> Record:
        try:
            record = self._definition.check(impl, case, args, device, thorough)
        except BackendUnavailableError as error:
            return self._definition.record(
                impl, case, device, "skip", f"{impl.name} fails to import: {error.__cause__!r}"
            )
        return self._definition.time(record, args, device) if timed and record.status == "pass" else record

    def _another_length(self, case: Case) -> Case | None:
        """A length that no block size divides, to catch kernels that are right only for whole blocks."""
        spec = self._spec
        dim = spec.rows or next((name for name in spec.lengths if name not in spec.widths), None)
        if dim is None or f"#{dim}" in case.dims:
            return None
        size = case.dims[dim]
        dims = case.dims | {
            dim: 67 if size < 32 and spec.tokens(case.dims) < 256 else size // 4 * 2 + 1 + 2 * (size < 2)
        }
        dims = spec.fitted(dims)
        return case._replace(dims=dims) if all(rule.holds(dims) for rule in spec.rules) else None

    def _stored(self, records: list[Record]) -> list[Record]:
        if all(record.status == "skip" for record in records):
            reason = records[0].reason if records else "its limits refuse every case"
            raise DispatchError(f"{self._spec.name}: nothing could be checked: {reason}")
        self._index.add(records)
        return records
