"""A workload file: one case a line, as a trace writes it or a person types it."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from popcorn.declare.binding import bind
from popcorn.declare.case import Case, dtype_named, spelled_dtype
from popcorn.declare.messages import unknown_name
from popcorn.declare.options import Choice
from popcorn.declare.plan import usual_case
from popcorn.declare.shapes import ROWS, shape_of
from popcorn.declare.spec import OpSpec, OptionParam
from popcorn.errors import FileFormatError
from popcorn.evidence.lines import Location, read_lines, require_short
from popcorn.implementations.catalog import CATALOG, definition_of, unknown_op

FIELDS = ("op", "dims", "dtype", "dtypes", "options", "grad", "autocast", "calls")
MOST_ELEMENTS = 2**40


class Item(NamedTuple):
    op: str
    case: Case
    calls: int = 1

    def fields(self) -> dict[str, Any]:
        case = self.case
        dims = {_shown(definition_of(self.op).spec, name): size for name, size in case.dims.items()}
        fields = {"op": self.op, "dims": dims, "dtypes": case.dtypes, "options": case.options, "grad": list(case.grad)}
        return fields | ({"autocast": case.autocast} if case.autocast else {})


def read_workload(path: Location) -> list[Item]:
    """Each case once, the most called first."""
    merged: dict[Any, Item] = {}
    for item in read_lines(path, parse_item):
        key = identity(definition_of(item.op).spec, item.case)
        merged[key] = merged[key]._replace(calls=merged[key].calls + item.calls) if key in merged else item
    if not merged:
        raise FileFormatError(f"{path} holds no case")
    return sorted(merged.values(), key=lambda item: -item.calls)


def identity(spec: OpSpec, case: Case) -> tuple[Any, ...]:
    """Cases with one identity share their evidence."""
    return spec.name, spec.kind(case), *case.dims.items()


def parse_item(fields: dict[str, Any]) -> Item:
    """Raises ValueError, naming the cause."""
    _known("field", fields, FIELDS)
    if not isinstance(name := fields.get("op"), str):
        raise ValueError('expected "op", with an op\'s name')
    if (name := name.strip()) not in CATALOG:
        raise ValueError(unknown_op(name))
    spec = definition_of(name).spec
    if type(calls := _whole(fields.get("calls", 1))) is not int or calls < 1:
        raise ValueError(f'"calls" must be a positive whole number, got {calls!r}')
    dtypes = {tensor: spelled_dtype(word) for tensor, word in _object(fields, "dtypes").items()}
    _known(f"tensor of {name}", dtypes, [param.name for param in spec.tensors])
    floats = [param.name for param in spec.tensors if param.floating and not param.optional]
    if "dtype" not in fields and (missing := [tensor for tensor in floats if tensor not in dtypes]):
        raise ValueError(f'no dtype for {missing[0]}: give "dtype" for all tensors, or "dtypes" for each')
    dtype = spelled_dtype(fields.get("dtype", "float32"))
    if "float" not in dtype:
        raise ValueError(f'"dtype" must be a floating dtype, got {fields["dtype"]!r}')
    present = {param.name: param.name in dtypes for param in spec.tensors if param.optional}
    options = option_values(spec, _object(fields, "options"))
    options |= {each.name: _whole(options[each.name]) for each in spec.options if each.integer and each.name in options}
    usual = usual_case(spec, dict.fromkeys(spec.dims, 1), dtype, True, options | present)
    autocast = spelled_dtype(fields["autocast"]) if fields.get("autocast") else None
    if autocast not in (None, "bfloat16", "float16"):
        raise ValueError(f'"autocast" must be bf16 or fp16, got {fields["autocast"]!r}')
    case = usual._replace(dims=_dims(spec, fields, usual), dtypes=usual.dtypes | dtypes)
    case = case._replace(grad=_grad(fields, case), autocast=autocast if spec.follows_autocast else None)
    return Item(name, checked(spec, case), calls)


def checked(spec: OpSpec, case: Case) -> Case:
    """Binding weightless tensors applies the same checks as a real call."""
    for option in spec.options:
        value = case.options[option.name]
        require_short(option.name, value)
        if isinstance(value, bool) and _is_numeric(option):
            raise ValueError(f"{option.name} must be a number, got {json.dumps(value)}")
    if max(spec.element_counts(case)) > MOST_ELEMENTS:
        raise ValueError("a tensor of these sizes is over the limit of 2^40 elements")
    arguments: dict[str, Any] = {param.name: None for param in spec.tensors} | case.options
    for param in spec.present(case):
        shape = shape_of(param.pattern, case.dims)
        arguments[param.name] = torch.empty(shape, dtype=dtype_named(case.dtypes[param.name]), device="meta")
    bound = bind(spec, arguments)[0]
    if name := spec.random_option(bound.options):
        raise ValueError(f"{name} makes the result random, so there is nothing to measure")
    return case._replace(dims=bound.dims, options=bound.options)


def _is_numeric(option: OptionParam) -> bool:
    kinds = set(map(type, option.role.values)) if isinstance(option.role, Choice) else {float}
    return bool not in kinds and (option.integer or not kinds.isdisjoint((int, float)))


def _shown(spec: OpSpec, dim: str) -> str:
    return "rows" if dim == ROWS and "rows" not in spec.dims else dim


def _object(fields: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(key, {}), dict):
        raise ValueError(f'"{key}" must be an object, in braces, got {value!r}')
    return value


def _whole(value: Any) -> Any:
    """8, "8" and 8.0 read alike."""
    quoted = isinstance(value, str) and value.strip().removeprefix("-").isdecimal()
    return int(value) if quoted or (isinstance(value, float) and value.is_integer()) else value


def _known(what: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(unknown_name(what, name, known))


def _dims(spec: OpSpec, fields: dict[str, Any], usual: Case) -> dict[str, int]:
    given = {_shown(spec, name): _whole(size) for name, size in _object(fields, "dims").items()}
    given = spec.with_added_dims(given)
    for name in spec.sized_by:
        if given.setdefault(name, usual.options[name]) != usual.options[name]:
            raise ValueError(f'{name} is an option: give it under "options"')
    names = {_shown(spec, name): name for name in usual.dims}
    _known(f"dim of {spec.name}", given, names)
    for name in names:
        if name not in given:
            raise ValueError(f'"dims" lacks {name}: {spec.name} needs {", ".join(names)}')
        size = given[name]
        if type(size) is not int or not 0 < size <= MOST_ELEMENTS:
            raise ValueError(f"{name} must be a whole number from 1 to 2^40, got {size!r}")
    return {dim: given[name] for name, dim in names.items()}


def option_values(spec: OpSpec, written: dict[str, Any]) -> dict[str, Any]:
    given, roles = dict(written), {option.name: option.role for option in spec.options}
    _known(f"option of {spec.name}", given, roles)
    for name, value in given.items():
        # JSON has no tuples or dtypes, so a declared value is recognised by how it is written.
        declared = role.values if isinstance(role := roles[name], Choice) else ()
        spellings = {json.dumps(each, default=repr): each for each in declared}
        given[name] = spellings.get(json.dumps(value), tuple(value) if isinstance(value, list) else value)
    return given


def _grad(fields: dict[str, Any], usual: Case) -> tuple[str, ...]:
    grad = fields.get("grad", False)
    if isinstance(grad, bool):
        return usual.grad if grad else ()
    if not (isinstance(grad, list) and all(isinstance(name, str) for name in grad)):
        raise ValueError(f'"grad" must be true, false or a list of tensors\' names, got {grad!r}')
    floats = [name for name, dtype in usual.dtypes.items() if "float" in dtype]
    _known("floating tensor", grad, floats)
    return tuple(name for name in floats if name in grad)
