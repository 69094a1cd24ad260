"""The commands that show what dispatch picks: `explain` and `winners`."""

import argparse
import ast
from collections import defaultdict
from typing import Any

import torch
from rich.text import Text

from popcorn import Op
from popcorn.bench.lookup import device_named, ops_named, unknown
from popcorn.bench.terminal import CommandError, Exit, duration, say, show_table
from popcorn.call.chooser import Chooser
from popcorn.declare.case import Case, spelled_dtype
from popcorn.declare.plan import dims_for, plan, usual_case
from popcorn.declare.shapes import ROWS
from popcorn.evidence.environment import environment_of
from popcorn.workload.items import checked

_DEFAULT_TOKENS = 4096


def _dtype(word: str | None, device: torch.device) -> str:
    try:
        name = spelled_dtype(word or ("bf16" if device.type == "cuda" else "fp32"))
    except ValueError:
        name = ""
    if name not in ("bfloat16", "float16", "float32", "float64"):
        raise unknown("dtype", str(word), ["bf16", "fp16", "fp32", "float64"])
    return name


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return {"true": True, "false": False}.get(text.lower(), text)


def _case(op: Op, settings: list[str], dtype: str, grad: bool) -> Case:
    spec = op.spec
    given = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise CommandError(f"expected NAME=VALUE, like rows=128, got {setting!r}")
        given[ROWS if name == "rows" and ROWS in spec.dims else name] = _value(text)
    optional = [param.name for param in spec.tensors if param.optional]
    names = [*spec.dims, *(option.name for option in spec.options), *optional]
    for name, value in given.items():
        if name not in names:
            raise unknown(f"setting of {op.name}", name, ["rows" if known == ROWS else known for known in names])
        if name in spec.dims and not (type(value) is int and 0 < value < 2**40):
            raise CommandError(f"{'rows' if name == ROWS else name} must be a positive whole number, got {value!r}")
    dims = dims_for(spec, _DEFAULT_TOKENS, spec.sizes.models[0] if spec.sizes.models else {})
    case = usual_case(spec, dims | {name: given[name] for name in dims if name in given}, dtype, grad, given)
    try:
        return checked(spec, case)
    except ValueError as error:
        raise CommandError(str(error)) from error


def explain(args: argparse.Namespace) -> Exit:
    (op,), device = ops_named([args.op])[:1], device_named(args.device)
    case = _case(op, args.settings, _dtype(args.dtype, device), args.grad)
    say(repr(Chooser(op.definition).explain(case, device, None)))
    return Exit.OK


def winners(args: argparse.Namespace) -> Exit:
    device = device_named(args.device)
    place, shown = environment_of(device), False
    for op in ops_named(args.ops):
        chooser = Chooser(op.definition)
        walls: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
        for name in op.definition.implementations:
            for evidence in sorted(chooser.index.of(name).on(place).fresh, key=lambda each: each.precedence):
                if timing := evidence.entry.timing:
                    walls[evidence.entry.kind, str(evidence.entry.dims)].setdefault(name, timing.wall_us)
        names = [name for name in op.definition.implementations if any(name in row for row in walls.values())]
        cases = [item.case for item in plan(op.spec, device.type) if item.timed] if walls else []
        rows = []
        for case in sorted(cases, key=lambda case: _order(op, case)):
            if row := walls.get((op.spec.kind(case), str(case.dims))):
                winner = chooser.explain(case, device, None).backend
                cells = [Text(duration(row[n]) if n in row else "-", "bold green" * (n == winner)) for n in names]
                rows.append([case.size_label(), case.dtype_label(), "both" if case.grad else "forward", *cells, winner])
        if rows:
            show_table(f"{op.name} on {place.model}", ["size", "dtype", "passes", *names, "dispatch runs"], rows)
            shown = True
    if not shown:
        say(f"Nothing is timed for {place.model} yet: run `popcorn fill`.")
    return Exit.OK


def _order(op: Op, case: Case) -> tuple[Any, ...]:
    fixed = list(op.spec.fixed_dims(case.dims).values())
    return bool(case.grad), case.dtype_label(), fixed, op.spec.tokens(case.dims)
