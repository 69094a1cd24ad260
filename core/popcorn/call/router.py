"""Everything that a call does when its key is new, or when its implementation raises."""

import itertools
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from popcorn.call import recompute, sharded
from popcorn.call.chooser import Chooser, current_criteria, measuring
from popcorn.call.first_use import first_use
from popcorn.call.scope import Scope
from popcorn.call.settings import settings
from popcorn.checks.in_process import InProcessChecks
from popcorn.declare.binding import bind
from popcorn.declare.case import Case
from popcorn.declare.spec import Arguments
from popcorn.errors import DispatchError, FallbackWarning
from popcorn.evidence.record import REFERENCE
from popcorn.evidence.store import switched_on
from popcorn.implementations.definition import OpDefinition
from popcorn.implementations.implementation import Implementation
from popcorn.measure.faults import describe, is_out_of_memory, is_sticky
from popcorn.notices import warn_once
from popcorn.selection.explanation import Explanation
from popcorn.torch_private import jit_tracing, saving_hooks, transformed

Result = TypeVar("Result")
Run = Callable[..., Any]

MOST_DECISIONS = 4096
SECONDS_BETWEEN_LOOKS = 0.5
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# On older releases, compiled code inlines the reference, and a forced backend runs outside the graph.
_CALLS_FROM_GRAPHS = torch.__version__ >= (2, 11)  # type: ignore[operator]
_serials = itertools.count()


class Router:
    def __init__(self, definition: OpDefinition) -> None:
        self.definition, self.spec = definition, definition.spec
        self.chooser = Chooser(definition)
        self.checks = InProcessChecks(definition, self.chooser.index)
        self.scope = Scope(self.spec.name)
        self.decisions: dict[Any, Callable[..., Any]] = {}
        self.next_look = 0.0
        self._always = (False, False)
        self._withheld: list[str] = []
        self._generation = 0
        self._lock = threading.RLock()
        self.serial = str(next(_serials))
        with settings.lock:
            settings.routers.add(self)

    def look(self) -> None:
        """Notices records that another process wrote, changed variables, and the import of an on-request library."""
        settings.look()
        self.next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
        always = (switched_on("POPCORN_VALIDATE"), switched_on("POPCORN_BENCH"))
        held = [impl.name for impl in self.definition.implementations.values() if impl.withheld()]
        if self.chooser.index.moved() or (always, held) != (self._always, self._withheld):
            self._always, self._withheld = always, held
            self.forget()

    def forget(self) -> None:
        self._generation += 1
        self.chooser.ranker.forget()
        self.decisions.clear()

    def measure(self, work: Callable[[], Result]) -> Result:
        """Runs checks, one thread at a time, and lets the next call see what they stored."""
        with self._lock:
            self.look()
            before, measuring.active = measuring.active, True
            try:
                result = work()
            finally:
                measuring.active = before
            if result:
                self.chooser.index.moved()
                self.forget()
            return result

    def miss(
        self, key: Any, arguments: Arguments, backend: str | None, validate: bool, bench: bool, lean: bool = False
    ) -> tuple[Any, Run]:
        """The result, and what gave it. With `lean` the reference is not run, and the result is None."""
        if measuring.references_only:
            return None if lean else self.spec.call(self.spec.reference, arguments), self.spec.reference
        forced = self.scope.current() if backend is None else backend
        if obstacle := self._obstacle(arguments):
            return self._reference_only(obstacle, arguments, forced, lean), self.spec.reference
        case, device = bind(self.spec, arguments)
        if self.spec.likely_mistake and (mistake := self.spec.likely_mistake(arguments)):
            warn_once(UserWarning, f"{self.spec.name}: {mistake}", topic=f"mistake in {self.spec.name}")
        criteria, empty = current_criteria(lean=lean), 0 in case.dims.values()
        imposed = None if forced is None else self.definition.named(forced)
        if imposed:
            imposed.refuse_if(imposed.refusals(case, device), self.spec.name)

        validate, bench = validate or self._always[0], bench or self._always[1]
        if (validate or bench) and not empty:
            if measuring.active or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
                key = None
            else:
                self.measure(lambda: self.checks.ensure(forced, case, arguments, device, bench))

        generation = self._generation
        if imposed:
            self.chooser.accept_forced(imposed, case, device, strict=validate or bench)
            order = [imposed]
        else:
            order = [self.definition.named(REFERENCE)] if empty else self.chooser.order(case, device, criteria)

        result, impl = self._first_that_runs(order, case, arguments, [], lean)
        if settings.traces:
            fallback = f"{order[0].name} raised" if impl is not order[0] else ""
            ranked = not (fallback or empty or imposed or settings.frozen)
            if ranked and impl.name == REFERENCE and self.chooser.ranker.is_unmeasured(case, device, criteria):
                fallback = "no evidence"
            self.chooser.note(None if empty else case, device, impl.name, fallback)
        self._remember(None if first_use.is_postponing(device) else key, run := impl.load(), generation)
        return result, run

    def lean(self, key: Any, arguments: Arguments) -> tuple[bool, Any]:
        """Whether a kernel ran, and its result."""
        if torch.compiler.is_dynamo_compiling():
            return self._from_graph(arguments, self.scope.mirror.forced, True)
        if time.monotonic() > self.next_look:
            self.look()
        region = saving_hooks(True) and recompute.current_region()
        turn = region.turn(self.spec.name) if region else recompute.Turn(self.spec.name)
        if (run := turn.run or self.decisions.get(key)) is not None:
            try:
                result, turn.run = None if run is self.spec.reference else self.spec.call(run, arguments), run
                return result is not None, result
            except Exception as error:
                # Below, the kernel raises again, and is blocked if another way works.
                if turn.run or not _recoverable(error):
                    raise
        result, turn.run = self.miss(key, arguments, None, False, False, lean=True)
        return result is not None, result

    def checkpointed(
        self, region: recompute.Region, key: Any, run: Run | None, arguments: Arguments, *choices: Any
    ) -> Any:
        """`choices` are the call's `backend`, `validate` and `bench`."""
        turn = region.turn(self.spec.name)
        if turn.run is not None:
            return sharded.call(self.spec, turn.run, arguments)
        if run is None:
            result, turn.run = self.miss(key, arguments, *choices)
            return result
        try:
            result, turn.run = self.spec.call(run, arguments), run
        except Exception as error:
            result, turn.run = self.recover(error, run, arguments, choices[0])
        return result

    def recover(self, error: Exception, run: Run, arguments: Arguments, backend: str | None) -> tuple[Any, Run]:
        if backend is not None or self.scope.current() or run is self.spec.reference or not _recoverable(error):
            raise error
        case, device = bind(self.spec, arguments)
        first, *rest = order = self.chooser.order(case, device, current_criteria())
        if first.load() is not run:
            result, impl = self._first_that_runs(order, case, arguments, [])
        elif rest:
            result, impl = self._first_that_runs(rest, case, arguments, [(first, error)])
        else:
            raise error
        return result, impl.load()

    def traced(self, arguments: Arguments, backend: str | None) -> Any:
        """The call as torch.compile sees it."""
        ran, result = self._from_graph(arguments, self.scope.mirror.forced if backend is None else backend, False)
        return result if ran else sharded.call(self.spec, self.spec.reference, arguments)

    def _from_graph(self, arguments: Arguments, forced: str | None, lean: bool) -> tuple[bool, Any]:
        if _CALLS_FROM_GRAPHS:
            from popcorn.call import compiled

            return compiled.traced(self.spec, self.serial, arguments, forced, lean)
        if forced is None or forced in (REFERENCE, "inductor"):
            return False, None
        return True, torch.compiler.disable(self.miss)(None, arguments, forced, False, False)[0]

    def explain(self, arguments: Arguments, backend: str | None, compiled: bool = False) -> Explanation:
        self.look()
        forced = self.scope.current() if backend is None else backend
        if forced is not None:
            self.definition.named(forced)
        if obstacle := self._obstacle(arguments):
            return Explanation(self.spec.name, REFERENCE, None, "any device", notes=(f"only it takes {obstacle}",))
        case, device = bind(self.spec, arguments)
        if forced is None and 0 in case.dims.values():
            return Explanation(self.spec.name, REFERENCE, case, device.type, notes=("the inputs are empty",))
        return self.chooser.explain(case, device, forced, current_criteria(compiled))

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
        if transformed():
            return "calls under torch.func or forward-mode differentiation"
        if jit_tracing():
            return "calls under torch.jit.trace"
        if name := self.spec.random_option(arguments):
            # It raises if the value is not a legal one.
            bind(self.spec, arguments)
            return f"calls with {name}, whose results are random"
        return None

    def _reference_only(self, obstacle: str, arguments: Arguments, forced: str | None, lean: bool) -> Any:
        exporting = _CALLS_FROM_GRAPHS and torch.compiler.is_exporting()
        if forced not in (None, REFERENCE) or (exporting and self.spec.empty_results):
            name = self.definition.named(forced or REFERENCE).name
            if not exporting:
                raise DispatchError(f"{self.spec.name}: backend {name!r} is forced, but only 'torch' takes {obstacle}")
            from popcorn.call import compiled

            ran, result = compiled.exported(self.chooser, arguments, name)
            if ran:
                return result
        self.chooser.note(None, None, REFERENCE, "" if forced else obstacle)
        return None if lean else sharded.call(self.spec, self.spec.reference, arguments)

    def _remember(self, key: Any, run: Callable[..., Any], generation: int) -> None:
        # A trace counts calls, so each must come here.
        if key is None or settings.traces:
            return
        if len(self.decisions) >= MOST_DECISIONS:
            self.decisions.clear()
        self.decisions[key] = run
        # Another thread stored evidence while this one was choosing.
        if generation != self._generation:
            self.decisions.pop(key, None)

    def _first_that_runs(
        self, order: list[Implementation], case: Case, arguments: Arguments, failed: list[Any], lean: bool = False
    ) -> tuple[Any, Implementation]:
        for impl in order:
            try:
                result = None if lean and impl.name == REFERENCE else self.spec.call(impl.load(), arguments)
                break
            except Exception as error:
                # If the reference raises too, the call is at fault and nothing is blocked.
                if impl is order[-1] or not _recoverable(error):
                    raise
                failed.append((impl, error))
        for culprit, fault in failed:
            self.chooser.ranker.blocked[culprit.name, self.spec.kind(case)] = reason = describe(fault)
            self.forget()
            message = f"{self.spec.name}[{culprit.name!r}] raised {reason}; it is blocked, and {impl.name} runs instead"
            warn_once(FallbackWarning, message)
        return result, impl


def _recoverable(error: Exception) -> bool:
    # Activation checkpointing ends a recomputation early by raising through the call.
    control_flow = type(error).__module__ == "torch.utils.checkpoint"
    return not (control_flow or is_out_of_memory(error) or is_sticky(error))
