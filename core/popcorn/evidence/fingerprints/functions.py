"""What a function in memory does: its source, or else its bytecode."""

import ast
import copy
import dis
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

from popcorn.evidence.fingerprints.messages import last_name
from popcorn.evidence.fingerprints.syntax import Canonical, Reference

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


def read(function: types.FunctionType) -> Canonical:
    code, namespace = function.__code__, function.__globals__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, namespace))
    try:
        on_line = _functions_by_line(source).get(code.co_firstlineno, [])
        # A user's file may have been edited since it was imported.
        current = str(namespace.get("__name__")).startswith("popcorn.") or code in _compiled(source)
    except (SyntaxError, ValueError):
        return _from_bytecode(code)
    nodes = [node for node in on_line if getattr(node, "name", "<lambda>") == code.co_name]
    if len(nodes) > 1:
        nodes = _innermost(nodes, code)
    return Canonical(nodes[0]) if current and nodes else _from_bytecode(code)


def _innermost(lambdas: list[Any], code: types.CodeType) -> list[Any]:
    """Of the lambdas on one line, the smallest whose body holds all the instructions."""
    places = (step.positions for step in dis.get_instructions(code) if step.opname != "RETURN_VALUE")
    spans = [(at.lineno, at.col_offset) for at in places if at and at.end_col_offset]

    def holds(body: Any) -> bool:
        return all((body.lineno, body.col_offset) <= at < (body.end_lineno, body.end_col_offset) for at in spans)

    return sorted((each for each in lambdas if spans and holds(each.body)), key=lambda each: -each.col_offset)


@functools.lru_cache(maxsize=32)
def _functions_by_line(source: str) -> dict[int, list[ast.AST]]:
    found: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
        elif isinstance(node, ast.FunctionDef):
            kept = copy.copy(node)
            kept.decorator_list = [each for each in node.decorator_list if not last_name(each).startswith("register")]
            found.setdefault(min([node.lineno, *(each.lineno for each in node.decorator_list)]), []).append(kept)
    return found


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> list[types.CodeType]:
    with warnings.catch_warnings(action="ignore"):
        return list(_nested(compile(source, "", "exec", dont_inherit=True)))


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _from_bytecode(code: types.CodeType) -> Canonical:
    """It changes with messages and the Python version too, which only costs a new measurement."""
    result = Canonical(ast.Pass())
    for each in _nested(code):
        constants = [sorted(map(ascii, c)) if isinstance(c, frozenset) else c for c in each.co_consts]
        constants = [c for c in constants if not isinstance(c, types.CodeType)]
        result.text += ascii((each.co_code, each.co_exceptiontable, each.co_names, each.co_varnames, constants))
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in _LOADS:
                path = [step.argval]
                while steps[at + len(path)].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    path.append(steps[at + len(path)].argval)
                result.references.append(Reference(tuple(path)))
            elif step.opname == "IMPORT_NAME":
                module, level = tuple(filter(None, step.argval.split("."))), steps[at - 2].argval
                paths = [(*module, name) for name in steps[at - 1].argval or ()] or [module]
                result.references += [Reference(path, level=level) for path in paths]
            elif step.opname == "STORE_GLOBAL":
                result.assigned.add(step.argval)
        result.reads |= {"globals"} if {"globals", "eval", "exec"} & {*each.co_names} else set()
        result.reads |= {"modules"} if {"import_module", "__import__"} & {*each.co_names} else set()
        result.reads |= {"names"} if "__name__" in each.co_names else set()
    return result
