"""Source code as text that ignores comments, docstrings, layout and the Python version.

The loop's histories hold digests of it too.
"""

import ast
import hashlib
from collections.abc import Iterable

_IGNORED_FIELDS = ("ctx", "kind", "type_comment")


class Canonical:
    """`text` stands for the code. `names` holds the dotted names that it mentions, and `imports` its imports."""

    def __init__(self, node: ast.AST) -> None:
        self.names: set[tuple[str, ...]] = set()
        self.imports: list[ast.Import | ast.ImportFrom] = []
        self._parts: list[str] = []
        self._visit(node)
        self.text = " ".join(self._parts)

    def _visit(self, node: object) -> None:
        if isinstance(node, list):
            for item in node:
                self._visit(item)
        elif isinstance(node, ast.Constant):
            self._parts.append(ascii(node.value))
        elif not isinstance(node, ast.AST):
            self._parts.append(ascii(node))
        elif dotted := _dotted(node):
            self.names.add(dotted)
            self._parts.append(".".join(dotted))
        elif not _is_docstring(node):
            self._visit_fields(node)

    def _visit_fields(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.append(node)
        self._parts.append(f"({type(node).__name__}")
        for field in node._fields:
            value = getattr(node, field, None)
            if isinstance(node, ast.JoinedStr):
                # Some 3.12 releases pad format specifications with empty strings.
                value = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
            # New Python versions add fields that are empty for older code.
            if value is not None and value != [] and field not in _IGNORED_FIELDS:
                self._parts.append(f"{field}=")
                self._visit(value)
        self._parts.append(")")


def _dotted(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return (*owner, node.attr)
    return ()


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
