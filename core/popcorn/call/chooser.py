"""What a case runs in this process: the forced backend, the frozen choice, or the ranking."""

import contextlib
import logging
import threading
from collections.abc import Iterator

import torch

from popcorn.call.first_use import Call, first_use
from popcorn.call.settings import settings
from popcorn.declare.case import Case
from popcorn.errors import BackendVersionError, DispatchError, FallbackWarning, UnvalidatedWarning
from popcorn.evidence.admission import Admission, admit
from popcorn.evidence.environment import environment_of
from popcorn.evidence.index import EvidenceIndex
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation
from popcorn.notices import warn_once
from popcorn.selection.explanation import Explanation
from popcorn.selection.objective import Criteria
from popcorn.selection.ranker import Ranker
from popcorn.torch_private import deterministic
from popcorn.workload.frozen import AwaitsCheck

_log = logging.getLogger(__name__)


class _Measuring(threading.local):
    """An implementation under test may call ops itself. Those calls are not traced, and start no measuring."""

    active = False
    references_only = False


measuring = _Measuring()


@contextlib.contextmanager
def references_only() -> Iterator[None]:
    """A new call in this thread runs its reference, whatever is forced or frozen, and nothing notes it."""
    before, measuring.references_only = measuring.references_only, True
    try:
        yield
    finally:
        measuring.references_only = before


def current_criteria(compiled: bool = False, lean: bool = False) -> Criteria:
    return Criteria(settings.objective, compiled, lean, deterministic())


class Chooser:
    def __init__(self, definition: OpDefinition) -> None:
        self.definition, self._op = definition, definition.spec.name
        self.index = EvidenceIndex(self._op, definition.evidence_from)
        self.ranker = Ranker(definition, self.index.of)

    def order(self, case: Case, device: torch.device, criteria: Criteria) -> list[Implementation]:
        """What to try, best first, ending with the reference. A frozen choice comes alone."""
        if settings.frozen is not None:
            try:
                return [self._frozen(case, device, criteria)]
            except AwaitsCheck as error:
                first_use.before(Call(self._op, case, device, criteria, error.backend))
            return [self._frozen(case, device, criteria)]
        if first_use.serves(device) and not measuring.active:
            first_use.before(Call(self._op, case, device, criteria))
        order, is_new = self.ranker.order(case, device, criteria)
        if is_new:
            _log.debug("%s%s runs %s", self._op, case, order[0].name)
            self._mention_skipped_libraries(device)
            if not (criteria.compiled or first_use.has_warned) and (doubt := self.ranker.doubt(case, device, criteria)):
                warn_once(UnvalidatedWarning, doubt.message, topic=doubt.topic)
        return order

    def accept_forced(self, impl: Implementation, case: Case, device: torch.device, strict: bool = False) -> None:
        """Warns of what stands against it. With `strict`, a failure of this very code raises."""
        must_repeat, about = deterministic(), f"{self._op}: backend {impl.name!r} is forced, but it"
        admission = self._admit(impl, case, device, must_repeat)
        if admission.failure:
            message = f"{about} has a record of failure: {admission.objection}"
            if strict and not admission.failure.stale:
                raise DispatchError(message)
            warn_once(UnvalidatedWarning, message, topic=f"forced {self._op} {impl.name}")
        elif must_repeat and admission.objection and not admission.proof:
            warn_once(UnvalidatedWarning, f"{about} is not known to be deterministic")

    def admits_every_length(self, impl: Implementation, case: Case, device: torch.device) -> bool:
        """A failure blocks the lengths nearest to it, which a graph for many lengths cannot step around."""
        lengths = [name for name in self.definition.spec.lengths if name in case.dims]
        failures = self.index.of(impl.name).on(environment_of(device)).failures
        failed_at = [{name: each.entry.dims.get(name, case.dims[name]) for name in lengths} for each in failures]
        here, *there = (self._admit(impl, case._replace(dims=case.dims | dims), device) for dims in ({}, *failed_at))
        return not any(each.failure for each in (here, *there)) and bool(settings.frozen or here.proof)

    def explain(
        self, case: Case, device: torch.device, forced: str | None, criteria: Criteria | None = None
    ) -> Explanation:
        criteria = criteria or current_criteria()
        if forced:
            return self.ranker.explain(case, device, criteria, forced, "the backend is forced")
        if settings.frozen:
            frozen = self._frozen(case, device, criteria).name
            return self.ranker.explain(
                case, device, criteria, frozen, f"the choice is frozen in {settings.frozen.path}"
            )
        nominee = first_use.nominee(Call(self._op, case, device, criteria))
        return self.ranker.explain(case, device, criteria, nominee=nominee)

    def note(self, case: Case | None, device: torch.device | None, ran: str, fallback: str = "") -> None:
        for trace in () if measuring.active else settings.traces:
            trace.note(self.definition.spec, case, device, ran, fallback)

    def _mention_skipped_libraries(self, device: torch.device) -> None:
        """One that is installed was meant to be used."""
        for impl in self.definition.implementations.values():
            if (manifest := impl.manifest) and device.type in manifest.devices and not impl.withheld():
                refusal = impl.machine_refusal(device)
                if refusal and refusal.error is BackendVersionError:
                    warn_once(FallbackWarning, f"{manifest.name}'s kernels are not used: it {refusal.reason}")

    def _admit(self, impl: Implementation, case: Case, device: torch.device, must_repeat: bool = False) -> Admission:
        return admit(self.index.of(impl.name), case, environment_of(device), must_repeat)

    def _frozen(self, case: Case, device: torch.device, criteria: Criteria) -> Implementation:
        assert settings.frozen is not None
        path, impl = (
            settings.frozen.path,
            settings.frozen.choice(self.definition, case, device, criteria, self.index.of),
        )
        if (admission := self._admit(impl, case, device)).failure:
            raise DispatchError(f"{self._op}[{impl.name!r}] is frozen in {path}, but here: {admission.objection}")
        return impl
