"""Builds an op's declaration from its jaxtyping-annotated reference."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from popcorn.declare import shapes
from popcorn.declare.domains import Activation, Domain, Mask, Parameter
from popcorn.declare.options import Choice, Free, Role, Switch
from popcorn.declare.spec import Arguments, OpSpec, OptionParam, Rule, Sizes, TensorParam
from popcorn.errors import DeclarationError

RESERVED = ("backend", "validate", "bench")
_EMPTY = inspect.Parameter.empty


def declare(
    reference: Callable[..., Any],
    name: str | None = None,
    *,
    formula: str = "",
    inputs: Mapping[str, Domain] | None = None,
    options: Mapping[str, Role] | None = None,
    rules: Sequence[Rule] = (),
    sizes: Sizes | None = None,
    lengths: Sequence[str] | None = None,
    rows: str | None = None,
    hard_values: Mapping[str, Callable[[Arguments], Arguments]] | None = None,
    follows_autocast: bool = True,
    slack: tuple[float, str] | None = None,
    widths: Sequence[str] | None = None,
    sized_by: Sequence[str] = (),
    empty_results: Callable[[Arguments], Any] | None = None,
    reads_tables: bool = False,
    added: Sequence[str] = (),
    likely_mistake: Callable[[Arguments], str | None] | None = None,
    added_dims: Mapping[str, str] | None = None,
    without_added: Callable[..., tuple[Any, ...]] | None = None,
    emulates: bool = False,
    flaw_in: Callable[[Any], str | None] | None = None,
) -> OpSpec:
    name = name or reference.__name__
    if not (name.isidentifier() and name.isascii()):
        raise DeclarationError(f"an op's name must be an ASCII identifier, got {name!r}")
    if slack is not None and not (len(slack) == 2 and slack[0] >= 1 and slack[1].strip()):
        raise DeclarationError(f"{name}: slack must be (a factor of at least 1, the reason), got {slack!r}")
    signature = inspect.signature(reference)
    hints = typing.get_type_hints(reference)
    inputs, options = inputs or {}, options or {}
    if unknown := sorted({*inputs, *options, *sized_by} - set(signature.parameters)):
        raise DeclarationError(f"{name} has no parameter {unknown[0]!r}")

    defaulted = [p.name for p in signature.parameters.values() if p.default is not p.empty]
    by_name = any(p.kind is p.KEYWORD_ONLY for p in signature.parameters.values())
    if added and (by_name or list(added) != defaulted[-len(added) :]):
        raise DeclarationError(f"{name}: added must list its last parameters, positional ones with defaults")

    tensors, scalars = [], []
    for parameter in signature.parameters.values():
        _check_parameter(name, parameter)
        members = _union_members(hints.get(parameter.name))
        if any(map(_is_array, members)):
            tensors.append(_tensor(parameter, members, inputs.get(parameter.name)))
        else:
            scalars.append(_option(name, parameter, members, options.get(parameter.name)))
    if not tensors or tensors[0].optional:
        raise DeclarationError(f"{name} needs a required first tensor, annotated like Float[Tensor, '... hidden']")

    axes = [axis for param in tensors for axis in param.pattern]
    dims = tuple(dict.fromkeys([*(axis.name for axis in axes if not axis.formula), *sized_by]))
    if free := sorted(set(sized_by) - {option.name for option in scalars if isinstance(option.role, Choice)}):
        raise DeclarationError(f"{name}: {free[0]!r} is in sized_by, so it must be an option with a Choice of values")
    added_dims = added_dims or {}
    if added_dims and without_added is None:
        raise DeclarationError(f"{name}: added_dims needs without_added, for implementations that came before them")
    if unknown := sorted({*(widths or ()), *added_dims, *added_dims.values()} - set(dims)):
        raise DeclarationError(f"{name} has no dimension {unknown[0]!r}")
    for axis in axes:
        if missing := sorted(axis.needs() - set(dims)):
            raise DeclarationError(f"{name}: the axis {axis.name!r} uses {missing[0]!r}, which no argument gives alone")
    lengths = tuple(_default_lengths(tensors) if lengths is None else lengths)
    last = [param.pattern[-1].name for param in tensors if param.pattern and param.floating]
    if widths is None:
        widths = [dim for dim in dims if dim in last and dim not in lengths] or _any_last(dims, last)
    results = _results(hints.get("return"))
    spec = OpSpec(
        name=name,
        reference=reference,
        signature=signature,
        tensors=tuple(tensors),
        options=tuple(scalars),
        returns=tuple(shapes.parse(each.dim_str, "output") for one in results for each in one if _is_array(each)),
        dims=dims,
        lengths=lengths,
        widths=tuple(widths),
        rows=rows,
        rules=(*rules, *_broadcast_rules(tensors, dims)),
        sizes=sizes or Sizes(),
        hard_values=hard_values or {},
        follows_autocast=follows_autocast,
        formula=formula,
        slack=slack,
        sized_by=tuple(sized_by),
        empty_results=empty_results,
        reads_tables=reads_tables,
        added=tuple(added),
        likely_mistake=likely_mistake,
        added_dims=added_dims,
        without_added=without_added,
        emulates=emulates,
        flaw_in=flaw_in,
        optional_returns=tuple(at for at, members in enumerate(results) if type(None) in members),
    )
    return replace(spec, tensors=tuple(_with_domain(spec, param) for param in tensors))


def _check_parameter(op: str, parameter: inspect.Parameter) -> None:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise DeclarationError(f"{op}: name every parameter; {parameter} is not supported")
    if parameter.name in RESERVED or parameter.name.startswith("_"):
        raise DeclarationError(f"{op}: rename {parameter.name!r}; {', '.join(RESERVED)} and _names are reserved")


def _union_members(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _is_array(hint: Any) -> bool:
    return hasattr(hint, "dim_str")


def _tensor(parameter: inspect.Parameter, members: tuple[Any, ...], domain: Domain | None) -> TensorParam:
    array = next(filter(_is_array, members))
    return TensorParam(
        name=parameter.name,
        pattern=shapes.parse(array.dim_str, parameter.name),
        dtypes=frozenset(array.dtypes) if isinstance(array.dtypes, tuple) else None,
        dtype_label=array.dtype.__name__.lower(),
        optional=type(None) in members or parameter.default is None,
        default=parameter.default,
        domain=domain,
    )


def _option(op: str, parameter: inspect.Parameter, members: tuple[Any, ...], role: Role | None) -> OptionParam:
    default, hint = parameter.default, members[0]
    if hint is None and default is not _EMPTY:
        hint = type(default)
    if hint is None or getattr(hint, "__name__", "") == "Tensor":
        raise DeclarationError(
            f"{op}: annotate {parameter.name!r}: a tensor like Float[Tensor, '... hidden'], an option with its type"
        )
    if role is None:
        role = _default_role(hint, default, optional=type(None) in members or default is None)
    return OptionParam(parameter.name, role, default, integer=hint is int)


def _default_role(hint: Any, default: Any, optional: bool) -> Role:
    given = () if default is _EMPTY else (default,)
    if typing.get_origin(hint) is Literal:
        return Choice((*typing.get_args(hint), *([None] if optional else [])), closed=True)
    if hint is bool and not optional:
        return Choice((False, True), closed=True)
    if hint is float:
        usual = default if isinstance(default, int | float) else 0.5
        probe = 0.1 if abs(usual) < 0.01 else 0.7 * usual
        return Switch(off=None, on=usual, probe=probe) if optional else Free(probe)
    if hint is int and isinstance(default, int):
        return Choice((default, default + 1))
    return Choice(given)


def _default_lengths(tensors: list[TensorParam]) -> list[str]:
    variadic = list(dict.fromkeys(axis.name for param in tensors for axis in param.pattern if axis.variadic))
    return variadic or [axis.name for axis in tensors[0].pattern[:-1] if not axis.formula]


def _any_last(dims: tuple[str, ...], last: list[str]) -> tuple[str, ...]:
    """An op over flat tensors has no width of its own, so its length's raggedness is what picks a kernel's path."""
    return tuple(dim for dim in dims if dim in last)


def _broadcast_rules(tensors: list[TensorParam], dims: tuple[str, ...]) -> list[Rule]:
    def rule(argument: str, dim: str) -> Rule:
        return Rule(argument, f"{dim} equal to 1 or {dim[1:]}", lambda d: d.get(dim, 1) in (1, d[dim[1:]]))

    marked = [(param.name, axis.name) for param in tensors for axis in param.pattern if axis.name.startswith("#")]
    return [rule(argument, dim) for argument, dim in marked if dim[1:] in dims]


def _results(hint: Any) -> list[tuple[Any, ...]]:
    """The types that each result may have. Of "a tensor or a tuple", the tuple counts."""
    several = (typing.get_args(member) for member in _union_members(hint) if typing.get_origin(member) is tuple)
    return [_union_members(result) for result in next(several, (hint,))]


def _with_domain(spec: OpSpec, param: TensorParam) -> TensorParam:
    if param.domain is not None:
        return param
    if param.floating:
        carries_data = spec.has_length(param) or param.name == spec.tensors[0].name
        return replace(param, domain=Activation() if carries_data else Parameter())
    return replace(param, domain=Mask()) if param.dtypes and "bool" in param.dtypes else param
