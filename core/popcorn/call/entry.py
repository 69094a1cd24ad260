"""Generates an op's `__call__` for its own signature, so that a warm call is one key and one lookup."""

import inspect
import linecache
import time
from typing import Any

import torch
from torch.autograd import forward_ad

from popcorn.call import recompute
from popcorn.call.router import Router
from popcorn.call.settings import settings
from popcorn.declare.binding import as_mask
from popcorn.declare.options import Choice, Switch
from popcorn.declare.spec import OpSpec, OptionParam, TensorParam
from popcorn.torch_private import (
    DUAL_LEVEL_SOURCE,
    any_autocast,
    deterministic,
    functorch_active,
    jit_tracing,
    saving_hooks,
)

_TEMPLATE = """\
def __call__(_self, {parameters}, {choices}):{tupled}{masks}
    if _is_compiling():
        return _router.traced({named}, backend)
    if _now() > _router.next_look:
        _router.look()
    try:
        _key = (
            {key},
            backend, _scope(), _grad_enabled(), {autocast}
            # The rare modes share one place, since each place costs a hash.
            (validate or bench or _objective() or _deterministic() or {transformed})
            and (validate, bench, _objective(), _deterministic(), {transformed}),
        )
        _run = _lookup(_key)
    except (_AttributeError, _TypeError, _ValueError, _RuntimeError):
        _key = _run = None
    if _saving_hooks(True) and (_region := _checkpoint_region()):
        return _router.checkpointed(_region, _key, _run, {named}, backend, validate, bench)
    if _run is None:
        return _router.miss(_key, {named}, backend, validate, bench)[0]
    try:
        return _run({passed})
    except _Exception as _error:
        return _router.recover(_error, _run, {named}, backend)[0]


def _lean_key({parameters}):{tupled}{masks}
    try:
        _key = ("lean", {key}, _scope(), _grad_enabled(), {autocast} _objective(), _deterministic(), {transformed})
        _hash(_key)
    except (_AttributeError, _TypeError, _ValueError, _RuntimeError):
        _key = None
    return _key, {named}
"""
_TUPLED = """
    if _isinstance({name}, _list):
        {name} = _tuple({name})"""


def _autocast_state() -> tuple[Any, ...]:
    cuda = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    return cuda, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


def _tensor_key(param: TensorParam) -> str:
    facts = ", ".join(f"{param.name}.{fact}" for fact in ("shape", "dtype", "device", "requires_grad", "__class__"))
    return f"{param.name} is None or ({facts})" if param.optional else facts


def _option_key(option: OptionParam) -> str:
    """A free number adds only whether it is legal, so that a schedule of values shares one decision."""
    name, role = option.name, option.role
    if isinstance(role, Choice):
        return name
    legal = f"{role.low!r} <= {name} <= {role.high!r}"
    if option.integer:
        legal = f"({name}.__class__, {legal})"
    if not isinstance(role, Switch):
        return legal
    return f"(None if {name} is None else {legal})" if role.off is None else f"{name} == {role.off!r}, {legal}"


def generate_entries(spec: OpSpec, router: Router) -> dict[str, Any]:
    """The members of the op's class. `_lean_key` gives a `lean` call's key, and its arguments by name."""
    namespace: dict[str, Any] = {
        "_router": router,
        "_as_mask": as_mask,
        "_lookup": router.decisions.get,
        "_scope": router.scope.stack.get,
        "_objective": settings.block_objective.get,
        "_saving_hooks": saving_hooks,
        "_checkpoint_region": recompute.current_region,
        "_now": time.monotonic,
        "_is_compiling": torch.compiler.is_dynamo_compiling,
        "_grad_enabled": torch.is_grad_enabled,
        "_any_autocast": any_autocast,
        "_deterministic": deterministic,
        "_autocast_state": _autocast_state,
        "_transformed": functorch_active,
        "_jit_tracing": jit_tracing,
        "_forward_ad": forward_ad,
        **{f"_{builtin.__name__}": builtin for builtin in (isinstance, list, tuple, hash)},
        **{f"_{error.__name__}": error for error in (AttributeError, TypeError, ValueError, RuntimeError, Exception)},
    }
    parameters, passed, starred = [], [], False
    for name, parameter in spec.signature.parameters.items():
        by_name = parameter.kind is parameter.KEYWORD_ONLY
        if by_name and not starred:
            parameters.append("*")
            starred = True
        namespace[f"_default_{name}"] = parameter.default
        parameters.append(name if parameter.default is inspect.Parameter.empty else f"{name}=_default_{name}")
        passed.append(f"{name}={name}" if by_name else name)
    source = _TEMPLATE.format(
        parameters=", ".join(parameters),
        choices=("" if starred else "*, ") + "backend=None, validate=False, bench=False",
        tupled="".join(_TUPLED.format(name=option.name) for option in spec.options if option.sequence),
        masks="".join(f"\n    {name} = _as_mask({name})" for name in spec.masks),
        named="{" + ", ".join(f"{name!r}: {name}" for name in spec.signature.parameters) + "}",
        key=", ".join([*map(_tensor_key, spec.tensors), *map(_option_key, spec.options)]),
        autocast="_any_autocast() and _autocast_state()," if spec.follows_autocast else "",
        passed=", ".join(passed),
        transformed=f"_transformed() or _jit_tracing() or {DUAL_LEVEL_SOURCE} >= 0",
    )
    filename = f"<popcorn entry of {spec.name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    namespace["__call__"].__qualname__ = spec.name
    return {"__call__": namespace["__call__"], "_lean_key": staticmethod(namespace["_lean_key"])}
