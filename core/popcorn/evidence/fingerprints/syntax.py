"""Code as a text of what it does. Layout, messages, local names, annotations and the Python version leave no trace.

Any change to this text makes every stored record stale.
"""

import ast
import enum
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from popcorn.evidence.fingerprints.messages import effects, is_text, last_name, messages_of, only_logs, spelling

SOURCE_FILE = re.compile(r"[^\n\0]{1,250}\.(c|cc|cpp|cu|cuh|h|hpp|ptx|cubin|so|npy|npz|pt|safetensors|json|bin)")
_IGNORED_FIELDS = ("ctx", "kind", "type_comment")
# Decorators that read neither a function's name nor its annotations, and those that compile by its annotations.
_INDIFFERENT = ("staticmethod", "classmethod", "property", "cached_property", "wraps", "cache", "lru_cache")
_KERNELS = ("jit", "Kernel")
_SCHEMAS = ("custom_op", "triton_op", "script")
_TRITONS_HINT = re.compile(r".*constexpr|\w+(\.language)?\.((u?int|b?float)\d+|pointer_type|const)")
# The attributes and functions through which code reads what otherwise does not count.
_READERS = {
    **dict.fromkeys(("__name__", "__qualname__"), "names"),
    **dict.fromkeys(("__annotations__", "annotation", "get_type_hints", "get_annotations"), "annotations"),
    **dict.fromkeys(("locals", "f_locals"), "locals"),
    **dict.fromkeys(("globals", "f_globals"), "globals"),
}


class Use(enum.IntEnum):
    """How much a mention can tell of a function: what it computes, its parameters' names too, or its own name too."""

    BY_POSITION = 0
    BY_KEYWORD = 1
    AS_VALUE = 2


class Reference(NamedTuple):
    """A dotted name from outside. With a `level`, it comes from an import that has that many leading dots."""

    path: tuple[str, ...]
    use: Use = Use.AS_VALUE
    level: int | None = None


class _Scope:
    def __init__(self, parent: "_Scope | None", kind: str) -> None:
        self.parent, self.kind = parent, kind
        self.bindings: Counter[str] = Counter()
        self.declared: dict[str, type] = {}
        self.imports: dict[str, Reference] = {}
        # In a class, the attributes that earlier statements set.
        self.members: set[str] = set()
        self.compiled = False

    def owner(self, name: str) -> "_Scope | None":
        """The function whose variable this is, or None for a global."""
        if self.parent is None or self.declared.get(name) is ast.Global:
            return None
        local = self.kind != "class" and name in self.bindings and name not in self.declared
        return self if local else self.parent.owner(name)


Variable = tuple[_Scope | None, str]


class _Mention(NamedTuple):
    scope: _Scope
    path: tuple[str, ...]
    use: Use | None  # None where it is bound.
    imports: Reference | None = None

    def variable(self) -> Variable:
        return self.scope.owner(self.path[0]), self.path[0]


def imported(statement: ast.Import | ast.ImportFrom) -> Iterable[tuple[str, Reference]]:
    for alias in statement.names:
        path = tuple(alias.name.split("."))
        if isinstance(statement, ast.ImportFrom):
            module = statement.module.split(".") if statement.module else ()
            yield alias.asname or alias.name, Reference((*module, *path), level=statement.level)
        else:
            yield alias.asname or path[0], Reference(path if alias.asname else path[:1], level=0)


class Canonical:
    """`text` numbers its `references`, for which a fingerprint puts in what they stand for.

    Some things count only if reached code can tell: `reads` has the topics that this code looks into, and `if_read`
    what it has to add on each. `parameters` are a function's, which count unless it is only called by position.
    """

    def __init__(self, node: ast.AST) -> None:
        self.name = getattr(node, "name", "")
        self.parameters: list[str] = []
        self.files: list[str] = []
        self.assigned: set[str] = set()
        self.reads: set[str] = set()
        self.if_read: dict[str, list[str]] = defaultdict(list)
        self._root, self._scope = node, _Scope(None, "module")
        self._parts: list[Any] = []
        self._texts: list[tuple[_Mention, ast.expr, int, int]] = []
        self._caught: list[_Mention] = []
        self._inner_functions: list[_Mention] = []
        self._visit(node)
        self.text, self.references = self._resolve()
        if self.assigned:
            self.reads.add("variables")
        if "names" in self.reads and isinstance(node, ast.ClassDef):
            self.if_read["names"].append(self.name)

    def _resolve(self) -> tuple[str, list[Reference]]:
        """Only now is it known whose variable each name is, and whether anything but a message reads it."""
        words = self._parts
        uses: dict[Variable, set[Use | None]] = defaultdict(set)
        mentions = [(at, part, part.variable()) for at, part in enumerate(words) if type(part) is _Mention]
        for _, mention, variable in mentions:
            uses[variable].add(mention.use)

        def is_read(variable: Variable) -> bool:
            return uses[variable] != {None}

        if any(is_read(each.variable()) for each in self._caught):
            self.reads.add("messages")
        self.if_read["names"] += [f.path[0] for f in self._inner_functions if Use.AS_VALUE in uses[f.variable()]]
        for target, text, start, end in self._texts:
            if target.variable()[0] and not is_read(target.variable()) and "locals" not in self.reads:
                words[start:end] = [""] * (end - start)
                self._note_message(text)

        variables: dict[Variable, int] = {}
        references: dict[Reference, int] = {}
        for at, (_, path, use, imports), variable in mentions:
            if not words[at]:
                continue
            (owner, name), word, outside = variable, "", [imports] if imports else []
            if owner is None:
                outside.append(Reference(path, use or Use.BY_POSITION))
                self.assigned.update(path if use is None else ())
            elif name in owner.imports and owner.bindings[name] == 1 and is_read(variable):
                # As good as an import at the top of the file.
                source = owner.imports[name]
                outside = [] if use is None else [Reference(source.path + path[1:], use, source.level)]
            else:
                word = ".".join((f"%{variables.setdefault(variable, len(variables))}", *path[1:]))
            for each in outside:
                word += f"${references.setdefault(each, len(references))}"
            words[at] = word
        self.if_read["locals"] = [name for _, name in variables]
        return " ".join(filter(None, words)), list(references)

    def _visit(self, node: Any, use: Use = Use.AS_VALUE) -> None:
        kind = type(node)
        if kind is ast.Name or kind is ast.Attribute:
            self._dotted(node, use)
        elif kind is list:
            for item in node:
                self._visit(item, use)
        elif kind is ast.Constant:
            self._parts.append(ascii(node.value))
            if type(node.value) is str:
                self._look_for_reader(node.value)
                self.files += [node.value] if SOURCE_FILE.fullmatch(node.value) else []
        elif kind in _SPECIAL:
            _SPECIAL[kind](self, node)
        elif isinstance(node, ast.AST):
            self._fields(node)
        else:
            self._parts.append(f"~{node!a}")

    def _fields(self, node: ast.AST, **changed: Any) -> None:
        self._parts.append(f"({type(node).__name__}")
        for field in node._fields:
            value = changed[field] if field in changed else getattr(node, field, None)
            # New Python versions add fields that are empty for older code.
            if value is not None and value != [] and field not in _IGNORED_FIELDS:
                self._parts.append(f"{field}=")
                self._visit(value)
        self._parts.append(")")

    def _group(self, title: str, *members: Any, use: Use = Use.AS_VALUE) -> None:
        self._parts.append(f"({title}")
        for member in members:
            self._visit(member, use)
        self._parts.append(")")

    def _look_for_reader(self, name: str) -> None:
        if name in _READERS:
            self.reads.add(_READERS[name])

    def _dotted(self, node: Any, use: Use) -> None:
        attributes: tuple[str, ...] = ()
        while type(node) is ast.Attribute:
            self._look_for_reader(node.attr)
            attributes, node = (node.attr, *attributes), node.value
        if type(node) is not ast.Name:
            self._group(".".join(("", *attributes)), node)
        elif type(node.ctx) is not ast.Load:
            self._bind(node.id)
        elif node.id in self._scope.members:
            self._parts.append(".".join(("member", node.id, *attributes)))
        else:
            self._parts.append(_Mention(self._scope, (node.id, *attributes), use))

    def _bind(self, name: str, imports: Reference | None = None, scope: _Scope | None = None) -> _Mention:
        scope = scope or self._scope
        scope.bindings[name] += 1
        mention = _Mention(scope, (name,), None, imports)
        if scope.kind == "class":
            self._parts.append(f"member.{name}")
        if scope.kind != "class" or imports:
            self._parts.append(mention)
        return mention

    def _declaration(self, node: ast.Global | ast.Nonlocal) -> None:
        self._scope.declared |= dict.fromkeys(node.names, type(node))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for name, source in imported(node):
            self._scope.imports[name] = source
            self._bind(name, source)

    def _function(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        decorators, given, outer = getattr(node, "decorator_list", []), node.args, self._scope
        kinds = {last_name(each) for each in decorators}
        decorated, has_schema = not kinds.issubset(_INDIFFERENT), not kinds.isdisjoint(_SCHEMAS)
        parameters = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
        hints = [each.annotation if each else None for each in parameters]
        compiled = has_schema or not kinds.isdisjoint(_KERNELS) or any(map(_is_tritons, hints))

        self._parts.append(f"({type(node).__name__} {len(given.posonlyargs)} {len(given.args)}")
        if node is not self._root and not isinstance(node, ast.Lambda):
            bound = self._bind(node.name)
            self._inner_functions += [] if decorators else [bound]
        names = [each.arg for each in given.args]
        if node is self._root and not decorated:
            self.parameters, names = names, []
        self._group("named", names, [each.arg for each in given.kwonlyargs])
        self._group("decorators", decorators, use=Use.BY_POSITION)
        self._group("defaults", given.defaults, given.kw_defaults)
        if compiled:
            self._group("hints", [None if hint and last_name(hint) == "tensor" else hint for hint in hints])
            self._visit([getattr(node, "returns", None)] if has_schema else [])
        elif decorated:
            hints.append(getattr(node, "returns", None))
            self.if_read["annotations"] += [ast.unparse(hint) if hint else "" for hint in hints]
        if decorated and "wraps" not in kinds:
            self.if_read["names"].append(getattr(node, "name", ""))

        self._scope = _Scope(outer, "function")
        self._scope.compiled = compiled
        for each in parameters:
            if each:
                self._bind(each.arg)
            else:
                self._parts.append("-")
        self._visit(node.body)
        self._scope = outer
        self._parts.append(")")

    def _class(self, node: ast.ClassDef) -> None:
        if node is not self._root:
            self._bind(node.name)
        self._group("class", node.bases, node.keywords)
        self._group("decorators", node.decorator_list, use=Use.BY_POSITION)
        self.if_read["names"] += [node.name] if node.decorator_list else []
        outer, self._scope = self._scope, _Scope(self._scope, "class")
        for statement in node.body:
            self._visit(statement)
            self._scope.members.update(self._scope.bindings)
        self._scope = outer
        self._parts.append("end")

    def _comprehension(self, node: Any) -> None:
        first, outer = node.generators[0], self._scope
        self._group("over", first.iter)
        self._scope = _Scope(outer, "comprehension")
        self._fields(first, iter=None)
        self._fields(node, generators=node.generators[1:])
        self._scope = outer

    def _walrus(self, node: ast.NamedExpr) -> None:
        scope = self._scope
        while scope.kind == "comprehension" and scope.parent:
            scope = scope.parent
        self._group("walrus", node.value)
        self._bind(node.target.id, scope=scope)

    def _capture(self, node: Any) -> None:
        """An `except` or a pattern, which hold the name that they bind as a string."""
        field = "rest" if isinstance(node, ast.MatchMapping) else "name"
        name, start = getattr(node, field), len(self._parts)
        if name and isinstance(node, ast.ExceptHandler):
            # Whether it has a name is of no account unless something reads it.
            self._caught.append(self._bind(name))
            self._texts.append((self._caught[-1], ast.Constant(""), start, len(self._parts)))
        elif name:
            self._bind(name)
        self._fields(node, **{field: None})

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        targets, start = node.targets if isinstance(node, ast.Assign) else [node.target], len(self._parts)
        if isinstance(node, ast.AnnAssign):
            field = self._scope.kind == "class"
            if self._scope.compiled or _is_tritons(node.annotation):
                self._group("hint", node.annotation)
            elif field:
                self._group("field", re.findall(r"ClassVar|InitVar|KW_ONLY", ast.unparse(node.annotation)))
            if node.value is None and not field:
                return
        self._group("assign", targets, node.value)
        target, value = targets[0], node.value
        named = self._scope.kind == "function" and len(targets) == 1 and isinstance(target, ast.Name)
        if named and value and is_text(value) and not any(effects(value)):
            # It may turn out that only messages read it.
            self._texts.append((_Mention(self._scope, (spelling(target),), None), value, start, len(self._parts)))

    def _call(self, node: ast.Call, messages: Iterable[ast.expr] = ()) -> None:
        callee, arguments = spelling(node), [each for each in node.args if each not in messages]
        if callee in ("locals", "globals"):
            self.reads.add(callee)
        elif (callee in ("eval", "exec") and len(arguments) == 1) or (callee in ("vars", "dir") and not arguments):
            self.reads |= {"locals", "globals"}
        elif callee.endswith(("get_type_hints", "get_annotations")):
            self.reads.add("annotations")
        elif callee.endswith(("import_module", "__import__", "sys.modules.get")):
            self._dynamic_import(arguments)
        self._group("call", node.func, use=Use.BY_KEYWORD if node.keywords else Use.BY_POSITION)
        is_hook = callee.endswith(("register_hook", "register_prehook"))
        self._group("with", arguments, use=Use.BY_POSITION if is_hook or callee in ("map", "filter") else Use.AS_VALUE)
        self._visit(node.keywords)
        self._messages(messages)

    def _dynamic_import(self, arguments: list[ast.expr]) -> None:
        name = getattr(arguments[0], "value", None) if len(arguments) == 1 else None
        if isinstance(name, str):
            self._bind("*", Reference(tuple(name.split(".")), level=0), _Scope(self._scope, "function"))
        elif arguments and spelling(arguments[0]) == "__name__":
            self.reads.add("globals")
        else:
            self.reads.add("modules")

    def _subscript(self, node: ast.Subscript) -> None:
        if type(node.value) is ast.Attribute and spelling(node.value) == "sys.modules":
            self._dynamic_import([node.slice])
        self._fields(node)

    def _expression(self, node: ast.Expr) -> None:
        value = node.value
        if isinstance(value, ast.Call) and only_logs(value):
            self._messages([*value.args, *value.keywords])
        elif isinstance(value, ast.Call):
            self._call(value, messages_of(value, raised=False))
        elif not isinstance(value, ast.Constant):
            self._fields(node)

    def _raise(self, node: ast.Raise) -> None:
        self._parts.append("(raise")
        if isinstance(node.exc, ast.Call):
            self._call(node.exc, messages_of(node.exc, raised=True))
        else:
            self._visit(node.exc)
        self._messages([node.cause] if node.cause else [])
        self._parts.append(")")

    def _assert(self, node: ast.Assert) -> None:
        self._group("assert", node.test)
        self._messages([node.msg] if node.msg else [])

    def _messages(self, messages: Iterable[ast.AST]) -> None:
        for message in messages:
            self._note_message(message)
            for effect in effects(message):
                self._group("effect", effect)

    def _note_message(self, message: ast.AST) -> None:
        leaves = (node for node in ast.walk(message) if isinstance(node, ast.Constant | ast.Name))
        self.if_read["messages"] += filter(None, (str(getattr(n, "value", None) or spelling(n)) for n in leaves))

    def _joined(self, node: ast.JoinedStr) -> None:
        # Some 3.12 releases pad format specifications with empty strings.
        self._fields(node, values=[part for part in node.values if getattr(part, "value", None) != ""])


_SPECIAL: dict[type, Any] = {
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda), Canonical._function),
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), Canonical._comprehension),
    **dict.fromkeys((ast.ExceptHandler, ast.MatchAs, ast.MatchStar, ast.MatchMapping), Canonical._capture),
    **dict.fromkeys((ast.Assign, ast.AnnAssign), Canonical._assignment),
    **dict.fromkeys((ast.Import, ast.ImportFrom), Canonical._import),
    **dict.fromkeys((ast.Global, ast.Nonlocal), Canonical._declaration),
    ast.ClassDef: Canonical._class,
    ast.NamedExpr: Canonical._walrus,
    ast.Call: Canonical._call,
    ast.Subscript: Canonical._subscript,
    ast.Expr: Canonical._expression,
    ast.Raise: Canonical._raise,
    ast.Assert: Canonical._assert,
    ast.JoinedStr: Canonical._joined,
    ast.Pass: lambda canonical, node: None,
}


def _is_tritons(hint: ast.expr | None) -> bool:
    text = hint.value if isinstance(hint, ast.Constant) else hint and spelling(hint)
    return isinstance(text, str) and _TRITONS_HINT.fullmatch(text) is not None


class Digest:
    """Gathers the parts of one fingerprint."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.reads: set[str] = set()
        self.if_read: dict[str, list[str]] = defaultdict(list)

    def add_code(self, code: Canonical) -> None:
        self.parts.append(code.text)
        self.reads |= code.reads
        for topic, texts in code.if_read.items():
            # A frame's variables are read by its own code, in all but debuggers.
            if topic != "locals" or topic in code.reads:
                self.if_read[topic] += texts

    def add_use(self, use: Use, name: str, parameters: Iterable[str]) -> None:
        self.parts += parameters if use >= Use.BY_KEYWORD else ()
        self.if_read["names"] += [name] if use is Use.AS_VALUE else []

    def value(self) -> str:
        parts = [*self.parts, *(text for topic in sorted(self.reads) for text in self.if_read[topic])]
        return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:20]


def core_name(path: Iterable[str]) -> str:
    """Popcorn's own names count without their modules, which may move."""
    *modules, last = path
    first = next((at for at, name in enumerate(modules) if name[:1].isupper()), len(modules))
    return ".".join(("popcorn", *modules[first:], last))
