"""Hands a call that torch.compile or torch.export is tracing to `compile`, with this process's settings."""

from typing import Any

import torch

from popcorn.call.chooser import Chooser, current_criteria
from popcorn.call.settings import settings
from popcorn.compile import planning
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.implementations.catalog import CATALOG
from popcorn.selection.objective import Objective


def traced(spec: OpSpec, serial: str, arguments: Arguments, forced: str | None, lean: bool) -> tuple[bool, Any]:
    """Dynamo traces this. Returns False, having run nothing, if the reference is the choice."""
    planning.show(spec, arguments)
    plan = _decide(spec.name, serial, forced, lean, settings.mirror.objective, settings.stamp)
    return planning.follow(spec, arguments, plan)


def exported(chooser: Chooser, arguments: Arguments, forced: str) -> tuple[bool, Any]:
    """torch.export runs Python itself, on fake tensors."""
    plan = planning.plan(chooser, arguments, forced, current_criteria(compiled=True))
    return planning.follow(chooser.definition.spec, arguments, plan)


@torch.compiler.assume_constant_result
def _decide(op: str, serial: str, forced: str | None, lean: bool, objective: str, stamp: str) -> tuple[Any, ...]:
    """`stamp` is here only to be guarded on. `serial` tells the op from a later one of its name."""
    router, arguments = CATALOG[op]._router, planning.shown()
    if router.serial != serial or arguments is None:
        return tuple(planning.reference_only(op, forced))
    router.look()
    chosen = Objective.parse(objective) if objective else settings.process_objective
    criteria = current_criteria(compiled=True, lean=lean)._replace(objective=chosen)
    return tuple(planning.plan(router.chooser, arguments, forced, criteria))
