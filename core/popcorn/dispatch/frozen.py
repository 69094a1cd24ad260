"""Choices written to a file, which then stand in for the ranking."""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from popcorn.declare.case import Case
from popcorn.declare.spec import OpSpec
from popcorn.dispatch.examiner import refuse
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.notices import warn_once
from popcorn.dispatch.objective import Aim, Objective
from popcorn.dispatch.registry import KERNELS
from popcorn.dispatch.settings import settings
from popcorn.dispatch.subject import Subject, size_of
from popcorn.dispatch.workload import Item, parse_item
from popcorn.errors import DispatchError, FileFormatError, UnvalidatedWarning
from popcorn.evidence.environment import environment_of
from popcorn.evidence.lines import Location, as_line, read_lines, write_lines
from popcorn.evidence.record import REFERENCE

FROZEN_FORMAT = 1
_HEADER = "popcorn_frozen"
_CHOICE_FIELDS = {"backend": str, "fingerprint": str, "arch": str, "objective": str, "compiled": bool, "lean": bool}


class _Choice(NamedTuple):
    item: Item
    backend: str
    fingerprint: str
    arch: str
    aim: Aim

    def line(self) -> str:
        values = (self.backend, self.fingerprint, self.arch, str(self.aim.objective), *self.aim[1:])
        return as_line(self.item.fields() | dict(zip(_CHOICE_FIELDS, values, strict=True)))


def _fingerprint(subject: Subject, impl: Implementation) -> str:
    return "" if impl.name == REFERENCE else f"{subject.reference_fingerprint}-{impl.fingerprint}"


def _family(spec: OpSpec, case: Case, arch: str, aim: Aim) -> tuple[Any, ...]:
    """A frozen choice reaches the calls that differ from its own only in length."""
    size, fixed = size_of(spec, case), spec.fixed_dims(case.dims).items()
    return spec.name, arch, spec.kind(case), size.shape_class, size.huge, aim.compiled, aim.lean, *fixed


class Frozen:
    def __init__(self, path: Location, choices: list[_Choice]) -> None:
        self.path, self.choices = path, choices
        self._families = defaultdict(list)
        for choice in choices:
            spec = KERNELS[choice.item.op].spec
            self._families[_family(spec, choice.item.case, choice.arch, choice.aim)].append(choice)

    @staticmethod
    def read(path: Location) -> "Frozen":
        choices = read_lines(path, _parse)
        if choices[:1] != [None]:
            raise FileFormatError(f"{path} lacks the first line that popcorn.freeze writes")
        return Frozen(path, [choice for choice in choices if isinstance(choice, _Choice)])

    def choice(self, subject: Subject, case: Case, device: torch.device, aim: Aim) -> Implementation:
        """Depends on the file and the call alone, or raises, so that no two processes differ."""
        spec, arch = subject.spec, environment_of(device).arch
        tokens = max(spec.tokens(case.dims), 1)

        def distance(choice: _Choice) -> tuple[bool, float, bool]:
            dims = choice.item.case.dims
            return choice.aim != aim, abs(math.log(spec.tokens(dims) / tokens)), dims != case.dims

        for choice in sorted(self._families.get(_family(spec, case, arch, aim), ()), key=distance):
            impl = subject.named(choice.backend)
            if refusal := impl.machine_refusal(device):
                raise refuse(f"{spec.name}, frozen in {self.path}", impl, [refusal])
            if choice.fingerprint != _fingerprint(subject, impl):
                raise DispatchError(f"{spec.name}[{impl.name!r}] changed after {self.path} was written: freeze again")
            if not impl.objections(case):
                return impl
        message = f"{self.path} has no choice for {spec.name}{case} on {arch}, so the torch reference runs"
        warn_once(UnvalidatedWarning, message, topic=f"unfrozen {spec.name}")
        return subject.named(REFERENCE)


def _parse(fields: dict[str, Any]) -> _Choice | None:
    if _HEADER in fields:
        if fields[_HEADER] != FROZEN_FORMAT:
            raise ValueError(f"format {fields[_HEADER]!r} is unknown to this release: upgrade popcorn-dispatch")
        return None
    for name, kind in _CHOICE_FIELDS.items():
        if not isinstance(fields.get(name), kind):
            raise ValueError(f'expected "{name}", as popcorn.freeze writes it')
    backend, fingerprint, arch, objective, compiled, lean = map(fields.pop, _CHOICE_FIELDS)
    return _Choice(parse_item(fields), backend, fingerprint, arch, Aim(Objective.parse(objective), compiled, lean))


def freeze(path: Location) -> None:
    """Writes today's choice for each case that this process has dispatched. `load_frozen` makes them binding."""
    settings.look()
    with settings.lock:
        routers = [router for router in settings.routers if router.chooser.seen]
    routers = [router for router in routers if getattr(KERNELS.get(router.spec.name), "_router", None) is router]
    choices = list(settings.frozen.choices) if settings.frozen else []
    for router in () if settings.frozen else routers:
        router.look()
        for case, device, aim in list(router.chooser.seen.values()):
            impl = router.chooser.order(case, device, aim)[0]
            fingerprint, arch = _fingerprint(router.subject, impl), environment_of(device).arch
            choices.append(_Choice(Item(router.spec.name, case), impl.name, fingerprint, arch, aim))
    if not choices:
        raise DispatchError("nothing to freeze: run your step first, so that dispatch sees its calls")
    write_lines(path, [as_line({_HEADER: FROZEN_FORMAT}), *sorted({choice.line() for choice in choices})])


def load_frozen(path: Location | None) -> None:
    """From now on, automatic dispatch runs what the file says. None goes back to ranking."""
    settings.look()
    settings.frozen = None if path is None else Frozen.read(path)
    settings.changed()
