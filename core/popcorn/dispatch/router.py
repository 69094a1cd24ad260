"""Everything that a call does when its key is new, or when its implementation raises."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from popcorn.declare.binding import bind
from popcorn.declare.case import Case
from popcorn.declare.spec import Arguments
from popcorn.dispatch import selection
from popcorn.dispatch.chooser import Chooser
from popcorn.dispatch.examiner import Examiner, refuse
from popcorn.dispatch.explanation import Explanation
from popcorn.dispatch.implementation import Implementation
from popcorn.dispatch.ledger import Ledger
from popcorn.dispatch.notices import warn_once
from popcorn.dispatch.scope import Scope
from popcorn.dispatch.subject import Subject
from popcorn.errors import DispatchError, FallbackWarning, UnvalidatedWarning
from popcorn.evidence.environment import environment_of
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import switched_on
from popcorn.measure.faults import describe, is_out_of_memory, is_sticky

Result = TypeVar("Result")

MOST_DECISIONS = 4096
SECONDS_BETWEEN_LOOKS = 0.5
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


class _Measuring(threading.local):
    """An implementation under test may call ops itself, and those calls must not start measuring in turn."""

    active = False


_measuring = _Measuring()


class Router:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.spec = subject, subject.spec
        self.ledger = Ledger(subject)
        self.chooser = Chooser(subject, self.ledger)
        self.examiner = Examiner(subject, self.ledger)
        self.scope = Scope(self.spec.name)
        self.decisions: dict[Any, Callable[..., Any]] = {}
        self.next_look = 0.0
        self._always = (False, False)
        self._generation = 0
        self._lock = threading.RLock()

    def look(self) -> None:
        """Notices records that another process wrote, and changed variables."""
        self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        always = (switched_on("POPCORN_VALIDATE"), switched_on("POPCORN_BENCH"))
        if self.ledger.moved() or always != self._always:
            self._always = always
            self.forget()

    def forget(self) -> None:
        self._generation += 1
        self.chooser.forget()
        self.decisions.clear()

    def measure(self, work: Callable[[], Result]) -> Result:
        """Runs the examiner, one thread at a time, and lets the next call see what it stored."""
        with self._lock:
            self.look()
            before, _measuring.active = _measuring.active, True
            try:
                result = work()
            finally:
                _measuring.active = before
            if result:
                self.ledger.moved()
                self.forget()
            return result

    def miss(self, key: Any, arguments: Arguments, backend: str | None, validate: bool, bench: bool) -> Any:
        forced = self.scope.current() if backend is None else backend
        if obstacle := self._obstacle(arguments):
            return self._reference_only(obstacle, arguments, forced)
        case, device = bind(self.spec, arguments)
        if forced is not None:
            self._require(self.subject.named(forced), case, device)
        validate, bench = validate or self._always[0], bench or self._always[1]
        empty = 0 in case.dims.values()
        if (validate or bench) and not empty:
            if _measuring.active or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                key = None
            else:
                self.measure(lambda: self.examiner.ensure(forced, case, arguments, device, bench))

        generation = self._generation
        if forced is not None:
            run = self._forced(self.subject.named(forced), case, device, strict=validate or bench)
            self._remember(key, run, generation)
            return self.spec.call(run, arguments)
        order = [self.subject.named(REFERENCE)] if empty else self.chooser.order(case, device)
        result, impl = self._first_that_runs(order, case, arguments, [])
        self._remember(key, impl.load(), generation)
        return result

    def recover(self, error: Exception, run: Callable[..., Any], arguments: Arguments, backend: str | None) -> Any:
        if backend is not None or self.scope.current() or run is self.spec.reference or not _recoverable(error):
            raise error
        case, device = bind(self.spec, arguments)
        first, *rest = order = self.chooser.order(case, device)
        if first.load() is not run:
            return self._first_that_runs(order, case, arguments, [])[0]
        return self._first_that_runs(rest, case, arguments, [(first, error)])[0]

    def traced(self, arguments: Arguments, backend: str | None) -> Any:
        """The call as torch.compile sees it: the reference is inlined, so that the compiler fuses it."""
        forced = self.scope.mirror.forced if backend is None else backend
        if forced is None or forced in (REFERENCE, "inductor"):
            return self.spec.call(self.spec.reference, arguments)
        return torch.compiler.disable(self.miss)(None, arguments, forced, False, False)

    def explain(self, arguments: Arguments, backend: str | None) -> Explanation:
        self.look()
        forced = self.scope.current() if backend is None else backend
        if forced is not None:
            self.subject.named(forced)
        if obstacle := self._obstacle(arguments):
            return Explanation(self.spec.name, REFERENCE, None, "any device", notes=(f"only it takes {obstacle}",))
        case, device = bind(self.spec, arguments)
        if forced is None and 0 in case.dims.values():
            return Explanation(self.spec.name, REFERENCE, case, device.type, notes=("the inputs are empty",))
        return self.chooser.explain(case, device, forced)

    def bind_for_measuring(self, arguments: Arguments) -> tuple[Case, torch.device]:
        if obstacle := self._obstacle(arguments):
            raise DispatchError(f"{self.spec.name}: nothing to check, only the reference takes {obstacle}")
        return bind(self.spec, arguments)

    def _obstacle(self, arguments: Arguments) -> str | None:
        """What kernels cannot see through, because they read raw memory and define only a plain backward."""
        for param in self.spec.tensors:
            tensor = arguments[param.name]
            if not isinstance(tensor, Tensor):
                continue
            if type(tensor) not in _PLAIN_TENSORS:
                return f"a {type(tensor).__name__}"
            if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
                return "meta, nested and sparse tensors"
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return "calls under torch.func or forward-mode differentiation"
        return "calls under torch.jit.trace" if torch._C._is_tracing() else None

    def _reference_only(self, obstacle: str, arguments: Arguments, forced: str | None) -> Any:
        if forced not in (None, REFERENCE):
            name = self.subject.named(forced).name
            raise DispatchError(f"{self.spec.name}: backend {name!r} is forced, but only 'torch' takes {obstacle}")
        return self.spec.call(self.spec.reference, arguments)

    def _require(self, impl: Implementation, case: Case, device: torch.device) -> None:
        if refusals := impl.refusals(case, device):
            raise refuse(self.spec.name, impl, refusals)

    def _forced(self, impl: Implementation, case: Case, device: torch.device, strict: bool) -> Callable[..., Any]:
        evidence = [] if impl.name == REFERENCE else self.ledger.fresh(impl.name, environment_of(device))
        if evidence and (failure := selection.recorded_failure(selection.Call(self.spec, case), evidence)):
            message = f"{self.spec.name}: backend {impl.name!r} is forced, but it has a record of failure: {failure}"
            if strict:
                raise DispatchError(message)
            warn_once(UnvalidatedWarning, message, topic=f"forced {self.spec.name} {impl.name}")
        return impl.load()

    def _remember(self, key: Any, run: Callable[..., Any], generation: int) -> None:
        if key is None:
            return
        if len(self.decisions) >= MOST_DECISIONS:
            self.decisions.clear()
        self.decisions[key] = run
        # Another thread stored evidence while this one was choosing.
        if generation != self._generation:
            self.decisions.pop(key, None)

    def _first_that_runs(
        self, order: list[Implementation], case: Case, arguments: Arguments, failed: list[Any]
    ) -> tuple[Any, Implementation]:
        for impl in order:
            try:
                result = self.spec.call(impl.load(), arguments)
                break
            except Exception as error:
                # If the reference raises too, the call is at fault and nothing is blocked.
                if impl.name == REFERENCE or not _recoverable(error):
                    raise
                failed.append((impl, error))
        for culprit, fault in failed:
            self.chooser.blocked[culprit.name, self.spec.kind(case)] = reason = describe(fault)
            self.forget()
            message = f"{self.spec.name}[{culprit.name!r}] raised {reason}; it is blocked, and {impl.name} runs instead"
            warn_once(FallbackWarning, message)
        return result, impl


def _recoverable(error: Exception) -> bool:
    # Activation checkpointing ends a recomputation early by raising through the call.
    control_flow = type(error).__module__ == "torch.utils.checkpoint"
    return not (control_flow or is_out_of_memory(error) or is_sticky(error))
