"""Choices written to a file, which then stand in for the ranking."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import OpSpec
from popcorn.errors import DispatchError, FileFormatError, UnvalidatedWarning
from popcorn.evidence.admission import admit
from popcorn.evidence.environment import Environment, environment_of
from popcorn.evidence.index import Lookup
from popcorn.evidence.lines import Location, as_line, read_lines, write_lines
from popcorn.evidence.position import size_of
from popcorn.evidence.record import REFERENCE
from popcorn.implementations.backends import own_manifests
from popcorn.implementations.catalog import definition_of
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation, PlainTorch
from popcorn.notices import warn_once
from popcorn.selection.objective import Criteria, Objective
from popcorn.workload.items import Item, parse_item

FROZEN_FORMAT = 1
_HEADER = "popcorn_frozen"
_CHOICE_FIELDS = {"backend": str, "fingerprint": str, "arch": str, "objective": str, "compiled": bool, "lean": bool}


class AwaitsCheck(DispatchError):
    """An upgrade changed a frozen backend of Popcorn's own, and its new code has no pass here."""

    backend = ""


class FrozenChoice(NamedTuple):
    item: Item
    backend: str
    fingerprint: str
    arch: str
    criteria: Criteria

    @staticmethod
    def of(
        definition: OpDefinition, impl: Implementation, case: Case, device: torch.device, criteria: Criteria
    ) -> "FrozenChoice":
        item, arch = Item(definition.spec.name, case), environment_of(device).arch
        return FrozenChoice(item, impl.name, _fingerprint(definition, impl), arch, criteria)

    def line(self) -> str:
        objective, compiled, lean, deterministic = self.criteria
        values = (self.backend, self.fingerprint, self.arch, str(objective), compiled, lean)
        fields = self.item.fields() | dict(zip(_CHOICE_FIELDS, values, strict=True))
        return as_line(fields | ({"deterministic": True} if deterministic else {}))


def _fingerprint(definition: OpDefinition, impl: Implementation) -> str:
    return "" if impl.name == REFERENCE else f"{definition.reference_fingerprint}-{impl.fingerprint}"


def _change(definition: OpDefinition, impl: Implementation, frozen: str) -> str | None:
    """An older release's fingerprint may have passed over some of the code."""
    reference, _, own = frozen.partition("-")
    if not (definition.code.may_match(reference) and impl.code.may_match(own)):
        return "changed"
    return None if definition.code.matches(reference) and impl.code.matches(own) else "may have changed"


def _vouched_for(impl: Implementation, case: Case, place: Environment, evidence_of: Lookup) -> bool:
    """No release ships records for a CPU. There its plain torch is judged by its tests, and only a failure bars it."""
    admission = admit(evidence_of(impl.name), case, place)
    return bool(admission.proof) or (isinstance(impl, PlainTorch) and place.device == "cpu" and not admission.failure)


def _family(spec: OpSpec, case: Case, arch: str, criteria: Criteria) -> tuple[Any, ...]:
    """A frozen choice reaches the calls that differ from its own only in length, objective or being lean."""
    size, fixed = size_of(spec, case), spec.fixed_dims(case.dims).items()
    modes = criteria.compiled, criteria.deterministic
    return spec.name, arch, spec.kind(case), size.shape_class, size.huge, *modes, *fixed


class Frozen:
    def __init__(self, path: Location, choices: list[FrozenChoice]) -> None:
        self.path, self.choices = path, choices
        self._families = defaultdict(list)
        for choice in choices:
            spec = definition_of(choice.item.op).spec
            self._families[_family(spec, choice.item.case, choice.arch, choice.criteria)].append(choice)

    @staticmethod
    def read(path: Location) -> "Frozen":
        choices = read_lines(path, _parse)
        if choices[:1] != [None]:
            raise FileFormatError(f"{path} lacks the first line that popcorn.freeze writes")
        return Frozen(path, [choice for choice in choices if isinstance(choice, FrozenChoice)])

    def write(self) -> None:
        write_lines(self.path, [as_line({_HEADER: FROZEN_FORMAT}), *sorted({each.line() for each in self.choices})])

    def choice(
        self, definition: OpDefinition, case: Case, device: torch.device, criteria: Criteria, evidence_of: Lookup
    ) -> Implementation:
        """Depends on the file and the call alone, or raises, so that no two processes differ."""
        spec, arch = definition.spec, (place := environment_of(device)).arch
        tokens = max(spec.tokens(case.dims), 1)

        def distance(choice: FrozenChoice) -> tuple[bool, bool, float, bool]:
            dims, others = choice.item.case.dims, (choice.criteria.lean != criteria.lean, choice.criteria != criteria)
            return *others, abs(math.log(spec.tokens(dims) / tokens)), dims != case.dims

        for choice in sorted(self._families.get(_family(spec, case, arch, criteria), ()), key=distance):
            impl = definition.named(choice.backend)
            if refusal := impl.machine_refusal(device):
                impl.refuse_if([refusal], f"{spec.name}, frozen in {self.path}")
            if impl.objections(case):
                continue
            if impl.name != REFERENCE and (change := _change(definition, impl, choice.fingerprint)):
                message = f"{spec.name}[{impl.name!r}] {change} after {self.path} was written: freeze again"
                # An upgrade of Popcorn must not strand the file, so a backend of its own runs on its new evidence.
                upgraded = definition.built_in and impl.backend in own_manifests()
                if change == "changed" and not upgraded:
                    raise DispatchError(message)
                if change == "changed" and not _vouched_for(impl, case, place, evidence_of):
                    error = AwaitsCheck(message)
                    error.backend = impl.name
                    raise error
                warn_once(UnvalidatedWarning, message, topic=f"changed since {self.path}")
            return impl
        sort = "deterministic choice" if criteria.deterministic else "choice"
        message = f"{self.path} has no {sort} for {spec.name}{case} on {arch}, so the torch reference runs"
        warn_once(UnvalidatedWarning, message, topic=f"unfrozen {spec.name}")
        return definition.named(REFERENCE)


def _parse(fields: dict[str, Any]) -> FrozenChoice | None:
    if _HEADER in fields:
        if fields[_HEADER] != FROZEN_FORMAT:
            raise ValueError(f"format {fields[_HEADER]!r} is unknown to this release: upgrade popcorn-dispatch")
        return None
    for name, kind in _CHOICE_FIELDS.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f'expected "{name}", as popcorn.freeze writes it')
    backend, fingerprint, arch, objective, compiled, lean = map(fields.pop, _CHOICE_FIELDS)
    criteria = Criteria(Objective.parse(objective), compiled, lean, fields.pop("deterministic", False) is True)
    return FrozenChoice(parse_item(fields), backend, fingerprint, arch, criteria)
