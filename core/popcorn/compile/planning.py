"""A call as torch.compile and torch.export trace it: the reference inlined, or a custom op."""

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.compile.symbolic import Chooses, SymbolicCall
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.errors import ArgumentError, DispatchError
from popcorn.evidence.record import REFERENCE
from popcorn.measure.trial import with_gaps
from popcorn.selection.objective import Criteria
from popcorn.torch_private import FakeTensor, dynamo_comptime, example_of, transformed

_comptime = dynamo_comptime()


class Plan(NamedTuple):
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


def show(spec: OpSpec, arguments: Arguments) -> None:
    """Dynamo traces this. Then `shown` has the arguments as Dynamo sees them."""
    _begin()
    for name in spec.positional + spec.keyword_only:
        _show(name, arguments[name])


def shown() -> Arguments | None:
    """None for a call that only the reference takes."""
    arguments, _pending.arguments = _pending.arguments, {}
    return arguments if _pending.plain and not transformed() else None


def follow(spec: OpSpec, arguments: Arguments, planned: tuple[Any, ...]) -> tuple[bool, Any]:
    call, outputs, several, gaps, wrong_call, refusal = planned
    if wrong_call:
        raise ArgumentError(wrong_call)
    if refusal:
        raise DispatchError(refusal)
    if not call:
        return False, None
    tensors = [arguments[param.name] for param in spec.tensors if arguments[param.name] is not None]
    results = torch.ops.popcorn.forward(tensors, call)
    return True, with_gaps(results[:outputs], gaps) if several else results[0]


@torch.compiler.assume_constant_result
def _begin() -> bool:
    _pending.arguments, _pending.plain = {}, True
    return True


def _show(name: str, value: Any) -> None:
    # A constant function would be handed a real tensor, and so fix its sizes. This shows the fake one.
    _comptime(_note)


def _note(frame: Any) -> None:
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


def reference_only(op: str, forced: str | None) -> Plan:
    refusal = f"{op}: backend {forced!r} is forced, but only 'torch' takes this call in compiled code"
    return Plan() if forced in (None, REFERENCE) else Plan(refusal=refusal)


def plan(chooser: Chooses, arguments: Arguments, forced: str | None, criteria: Criteria) -> Plan:
    definition = chooser.definition
    try:
        impl = None if forced is None else definition.named(forced)
        traceable = definition.spec.empty_results is None
        if impl is None and torch.compiler.is_exporting():
            # An exported program stays free of Popcorn unless a backend is forced or the reference cannot be traced.
            if traceable:
                return Plan()
            impl = definition.named(REFERENCE)
        if not SymbolicCall.has_sizes(arguments):
            return Plan()
        numbers = {name: value for name, value in arguments.items() if isinstance(value, torch.SymInt | torch.SymFloat)}
        call = SymbolicCall(chooser, arguments | {name: example_of(value) for name, value in numbers.items()})
        if definition.spec.random_option(call.case.options):
            # The custom op's backward would run the forward again, and draw other numbers.
            return reference_only(definition.spec.name, forced)
        if impl is None:
            impl = call.choose(criteria)
        elif not impl.compiles_reference:
            call.require(impl)
        inlined = traceable and (impl.name == REFERENCE or impl.compiles_reference)
        chooser.note(call.case, call.device, "inlined" if inlined else impl.name)
        if inlined:
            return Plan()
        for value in numbers.values():
            # The call's text holds the number, so the graph is guarded to it.
            (float if isinstance(value, torch.SymFloat) else int)(value)
        graph_call, several, gaps = call.graph_call(impl)
        return Plan(graph_call.text(), graph_call.outputs, several, gaps)
    except ArgumentError as error:
        return Plan(wrong_call=str(error))
    except DispatchError as error:
        return Plan(refusal=str(error))
