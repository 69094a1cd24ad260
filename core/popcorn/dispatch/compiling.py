"""A call as torch.compile and torch.export trace it: the reference inlined, or a custom op."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._subclasses.fake_tensor import FakeTensor

from popcorn.declare.spec import Arguments
from popcorn.dispatch.objective import Aim, Objective
from popcorn.dispatch.registry import KERNELS
from popcorn.dispatch.settings import settings
from popcorn.dispatch.symbolic import SymbolicCall
from popcorn.errors import ArgumentError, DispatchError
from popcorn.evidence.record import REFERENCE
from popcorn.measure.trial import with_gaps

if TYPE_CHECKING:
    from popcorn.dispatch.router import Router


class _Plan(NamedTuple):
    """With no `call`, the reference is inlined."""

    call: str = ""
    outputs: int = 1
    several: bool = False
    gaps: tuple[int, ...] = ()
    wrong_call: str = ""
    refusal: str = ""


class _Pending(threading.local):
    """The call that Dynamo is tracing, gathered one argument at a time."""

    def __init__(self) -> None:
        self.arguments: Arguments = {}
        self.plain = True


_pending = _Pending()


def traced(router: "Router", arguments: Arguments, forced: str | None, lean: bool) -> tuple[bool, Any]:
    """Dynamo traces this. Returns False, having run nothing, if the reference is the choice."""
    _begin()
    for name in router.spec.positional + router.spec.keyword_only:
        _show(name, arguments[name])
    plan = _decide(router.spec.name, router.serial, forced, lean, settings.mirror.objective, settings.stamp)
    return _follow(router, arguments, plan)


def exported(router: "Router", arguments: Arguments, forced: str) -> tuple[bool, Any]:
    """torch.export runs Python itself, on fake tensors."""
    return _follow(router, arguments, _plan(router, arguments, forced, Aim(compiled=True)))


def _follow(router: "Router", arguments: Arguments, plan: tuple[Any, ...]) -> tuple[bool, Any]:
    call, outputs, several, gaps, wrong_call, refusal = plan
    if wrong_call:
        raise ArgumentError(wrong_call)
    if refusal:
        raise DispatchError(refusal)
    if not call:
        return False, None
    tensors = [arguments[param.name] for param in router.spec.tensors if arguments[param.name] is not None]
    results = torch.ops.popcorn.forward(tensors, call)
    return True, with_gaps(results[:outputs], gaps) if several else results[0]


@torch.compiler.assume_constant_result
def _begin() -> bool:
    _pending.arguments, _pending.plain = {}, True
    return True


def _show(name: str, value: Any) -> None:
    # A constant function would be handed a real tensor, and so fix its sizes. This shows the fake one.
    comptime(_note)


def _note(frame: ComptimeContext) -> None:
    name, variable = frame.get_local("name").as_python_constant(), frame.get_local("value")
    kind = variable.python_type()
    if issubclass(kind, Tensor):
        _pending.arguments[name] = variable.as_fake()
        _pending.plain &= kind in (Tensor, torch.nn.Parameter, FakeTensor)
    elif variable.is_python_constant():
        _pending.arguments[name] = variable.as_python_constant()
    elif kind in (int, float) and variable.is_proxy():
        _pending.arguments[name] = variable.as_fake()
    else:
        _pending.plain = False


@torch.compiler.assume_constant_result
def _decide(op: str, serial: str, forced: str | None, lean: bool, objective: str, stamp: str) -> tuple[Any, ...]:
    """`stamp` is here only to be guarded on."""
    router, arguments = KERNELS[op]._router, _pending.arguments
    _pending.arguments = {}
    transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    if router.serial != serial or transformed or not _pending.plain:
        refusal = f"{op}: backend {forced!r} is forced, but only 'torch' takes this call in compiled code"
        return tuple(_Plan() if forced in (None, REFERENCE) else _Plan(refusal=refusal))
    router.look()
    aim = Aim(Objective.parse(objective) if objective else settings.process_objective, compiled=True, lean=lean)
    return tuple(_plan(router, arguments, forced, aim))


def _plan(router: "Router", arguments: Arguments, forced: str | None, aim: Aim) -> _Plan:
    try:
        impl = None if forced is None else router.subject.named(forced)
        traceable = router.spec.empty_results is None
        if impl is None and torch.compiler.is_exporting():
            # An exported program stays free of Popcorn unless a backend is forced or the reference cannot be traced.
            if traceable:
                return _Plan()
            impl = router.subject.named(REFERENCE)
        if not SymbolicCall.has_sizes(arguments):
            return _Plan()
        numbers = {name: value for name, value in arguments.items() if isinstance(value, torch.SymInt | torch.SymFloat)}
        call = SymbolicCall(router, arguments | {name: value.node.hint for name, value in numbers.items()})
        if impl is None:
            impl = call.choose(aim)
        elif not impl.compiles_reference:
            call.require(impl)
        inlined = traceable and (impl.name == REFERENCE or impl.compiles_reference)
        router.note(call.case, call.device, "inlined" if inlined else impl.name)
        if inlined:
            return _Plan()
        for value in numbers.values():
            # The call's text holds the number, so the graph is guarded to it.
            (float if isinstance(value, torch.SymFloat) else int)(value)
        crossing, several, gaps = call.crossing(impl)
        return _Plan(crossing.text(), crossing.outputs, several, gaps)
    except ArgumentError as error:
        return _Plan(wrong_call=str(error))
    except DispatchError as error:
        return _Plan(refusal=str(error))
