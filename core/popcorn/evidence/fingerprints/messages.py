"""Tells the words that code says to people from the strings that it computes with."""

import ast
import re
from collections.abc import Iterator

_LOGGING = re.compile(
    r"print|warnings\.warn|(.*[._])?(log|logger|logging|getLogger)\.(debug|info|warn|warning|error|exception|critical)"
    r"(_once)?",
    re.IGNORECASE,
)
_ASSERTING = ("static_assert", "device_assert", "_assert", "_check")
_PURE = re.compile(
    r"abs|ascii|float|int|len|list|max|min|repr|round|set|sorted|str|sum|tuple|type"
    r"|.*\.(dim|format|item|join|keys|max|min|numel|size|stride|tolist)"
)


def spelling(node: ast.AST) -> str:
    """A name with its attributes, through any calls: `a.b(c).d` is "a.b.d"."""
    if isinstance(node, ast.Call):
        return spelling(node.func)
    if isinstance(node, ast.Attribute):
        return f"{spelling(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    return spelling(node).rpartition(".")[2]


def is_text(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp):
        return is_text(node.left)
    if isinstance(node, ast.IfExp):
        return is_text(node.body) and is_text(node.orelse)
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr == "format" and is_text(node.func.value)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def only_logs(call: ast.Call) -> bool:
    return _LOGGING.fullmatch(spelling(call)) is not None


def messages_of(call: ast.Call, raised: bool) -> list[ast.expr]:
    """Those arguments that are messages, of a call that is raised or whose result is dropped."""
    name = last_name(call)
    if raised and name.endswith(("Error", "Exception", "Warning")):
        return call.args
    if name in _ASSERTING:
        return [each for each in call.args[1:] if is_text(each.body if isinstance(each, ast.Lambda) else each)]
    return list(filter(is_text, call.args)) if raised or name in ("warn", "warn_once") else []


def effects(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a message that may do more than describe."""
    calls = isinstance(node, ast.Call) and not _PURE.fullmatch(spelling(node))
    if calls or isinstance(node, ast.NamedExpr | ast.Await | ast.Yield | ast.YieldFrom):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from effects(child)
