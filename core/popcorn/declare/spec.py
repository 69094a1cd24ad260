"""The one declaration of an op, from which cases, shape errors and listings derive."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from popcorn.declare.case import Case
from popcorn.declare.domains import Boundaries, Domain, Mask
from popcorn.declare.options import Choice, Defaulted, Random, Role, Switch
from popcorn.declare.shapes import Pattern, shape_of, show

Arguments = dict[str, Any]
Dims = Mapping[str, int]

WIDE = 65536
FAR = 2**17 + 3
HUGE = 2**31


class Rule(NamedTuple):
    """A condition on dims that the shapes alone cannot state."""

    argument: str
    expected: str
    holds: Callable[[Dims], bool]


@dataclass(frozen=True)
class TensorParam:
    name: str
    pattern: Pattern
    dtypes: frozenset[str] | None
    dtype_label: str
    optional: bool
    default: Any
    domain: Domain | None

    @property
    def floating(self) -> bool:
        return self.dtypes is None or any("float" in name for name in self.dtypes)

    @property
    def usually_frozen(self) -> bool:
        return self.domain is not None and self.domain.usually_frozen


@dataclass(frozen=True)
class OptionParam:
    name: str
    role: Role
    default: Any
    integer: bool = False

    @property
    def sequence(self) -> bool:
        """Its values are tuples, for which a caller may pass lists."""
        return isinstance(self.role, Choice) and any(isinstance(value, tuple) for value in self.role.values)


class Use(NamedTuple):
    """A way in which real models call an op, which trying each option alone would miss.

    `changes` sets options, and marks optional tensors present with True. The tensors in `float32` stay in it beside
    half-precision ones. It is timed at the first model's dims for each count in `tokens`.
    At the check shapes in `mixed_at`, it is checked in every precision that a model's weights and autocast leave.
    There the tensors in `projected` come out of a linear layer, and other activations from the residual stream.
    With `far` it gets a far case too, with those dims changed. With `float16`, a GPU checks it in that dtype too.
    """

    changes: Mapping[str, Any]
    float32: tuple[str, ...] = ()
    tokens: tuple[int, ...] = ()
    grad: bool = True
    mixed_at: tuple[str, ...] = ()
    projected: tuple[str, ...] = ()
    far: Dims | None = None
    float16: bool = False


@dataclass(frozen=True)
class Sizes:
    """The sizes at which an op is checked and timed.

    `models` holds real models' fixed dims, the most common first. `lengths` turns a token count into the other dims.
    `checks` overrides the fixed dims of a check shape, by its name in `plan.CHECK_SHAPES`; None drops that shape,
    or under "huge" the case past 2^31 elements. "far" is one sequence, of `FAR` tokens if they are the op's `rows`,
    and otherwise of a few thousand, unless its dims say more, since the cost may be quadratic.
    `scratch` names the dims of a temporary larger than any argument.
    `tokens` replaces the counts at which it is timed. `fit` takes a made-up case's dims, which lack those of absent
    tensors, and returns the changes that make them obey the op's rules.
    """

    models: Sequence[Dims] = ()
    lengths: Callable[[int], Dims] | None = None
    checks: Mapping[str, Dims | None] = field(default_factory=dict)
    scratch: tuple[str, ...] = ()
    tokens: tuple[int, ...] | None = None
    fit: Callable[[Dims], Dims] | None = None
    uses: Sequence[Use] = ()


@dataclass(frozen=True)
class OpSpec:
    """`lengths` are the dims that change from call to call. Slices along `rows` are computed independently.

    The options in `sized_by` count as dims too, so that shapes and rules can read them.
    `empty_results` marks a reference that no compiler can trace, because it loops over a length or reads a tensor's
    values. It takes the arguments by name, and returns empty tensors like the reference's results.
    The results at the positions in `optional_returns` are None in some calls.
    `reads_tables` marks an op with small inputs that a model computes in its forward, and that many elements share.
    `added` names the last parameters, which came in a later release, so that an implementation may lack them.
    `added_dims` maps each dim that came in a later release to the one that it had to equal, which is its default.
    `without_added` takes a call's arguments, and returns those of an equal call that uses neither of these additions.
    `likely_mistake` looks at a call's shapes and options, and returns a warning if it is legal but probably not meant.
    `emulates` marks a reference that only stands in for a kernel, so that one that has passed runs even if untimed.
    `flaw_in` looks at each result and gradient of an implementation, and says what is wrong beyond its values.
    """

    name: str
    reference: Callable[..., Any]
    signature: inspect.Signature
    tensors: tuple[TensorParam, ...]
    options: tuple[OptionParam, ...]
    returns: tuple[Pattern, ...]
    dims: tuple[str, ...]
    lengths: tuple[str, ...]
    widths: tuple[str, ...]
    rows: str | None
    rules: tuple[Rule, ...]
    sizes: Sizes
    hard_values: Mapping[str, Callable[[Arguments], Arguments]]
    follows_autocast: bool
    formula: str
    slack: tuple[float, str] | None
    sized_by: tuple[str, ...] = ()
    empty_results: Callable[[Arguments], Any] | None = None
    optional_returns: tuple[int, ...] = ()
    reads_tables: bool = False
    added: tuple[str, ...] = ()
    likely_mistake: Callable[[Arguments], str | None] | None = None
    added_dims: Mapping[str, str] = field(default_factory=dict)
    without_added: Callable[..., tuple[Any, ...]] | None = None
    emulates: bool = False
    flaw_in: Callable[[Any], str | None] | None = None
    positional: tuple[str, ...] = field(init=False)
    keyword_only: tuple[str, ...] = field(init=False)
    # Boundaries that may be int32 or int64. The judge tries both, so one pass covers both.
    either_width: tuple[str, ...] = field(init=False)
    # Boolean masks. Numbers in their place are turned into bools, so one pass covers every dtype.
    masks: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        by_name = tuple(name for name, p in self.signature.parameters.items() if p.kind is p.KEYWORD_ONLY)
        object.__setattr__(self, "keyword_only", by_name)
        object.__setattr__(self, "positional", tuple(name for name in self.signature.parameters if name not in by_name))
        masks = (p.name for p in self.tensors if isinstance(p.domain, Mask) and p.dtype_label == "bool")
        object.__setattr__(self, "masks", tuple(masks))
        boundaries = [param for param in self.tensors if isinstance(param.domain, Boundaries)]
        object.__setattr__(
            self, "either_width", tuple(p.name for p in boundaries if {"int32", "int64"} <= (p.dtypes or set()))
        )

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Call the reference or an implementation."""
        positional = [arguments[name] for name in self.positional]
        if not self.keyword_only:
            return function(*positional)
        return function(*positional, **{name: arguments[name] for name in self.keyword_only})

    def results_like(self, arguments: Arguments) -> Any:
        """The results' shapes and dtypes, for arguments that are fake or meta tensors."""
        return self.call(self.reference, arguments) if self.empty_results is None else self.empty_results(arguments)

    def random_option(self, options: Arguments) -> str | None:
        """The option that makes this call's result random, if one does."""
        on = (o.name for o in self.options if isinstance(o.role, Random) and options[o.name] != o.role.off)
        return next(on, None)

    def fitted(self, dims: Dims) -> dict[str, int]:
        changes = self.sizes.fit(dims) if self.sizes.fit else {}
        return {name: changes.get(name, size) for name, size in dims.items()}

    def with_added_dims(self, dims: Dims) -> dict[str, int]:
        """With each that it lacks at its default, and then in the order of a call's dims."""
        lacking = {new: dims[old] for new, old in self.added_dims.items() if old in dims and new not in dims}
        every = {**dims, **lacking}
        return {name: every[name] for name in self.dims if name in every} | every if lacking else every

    def present(self, case: Case) -> list[TensorParam]:
        return [param for param in self.tensors if param.name in case.dtypes]

    def has_length(self, param: TensorParam) -> bool:
        return any(not axis.needs().isdisjoint(self.lengths) for axis in param.pattern)

    def fixed_dims(self, dims: Dims) -> dict[str, int]:
        """The sizes that a model fixes: all but the lengths."""
        return {name: size for name, size in dims.items() if name not in self.lengths}

    def tokens(self, dims: Dims) -> int:
        first = next(filter(self.has_length, self.tensors), self.tensors[0]).pattern
        return math.prod(dims[name] for name in self.lengths if any(name in axis.needs() for axis in first))

    def element_counts(self, case: Case) -> list[int]:
        counts = [math.prod(shape_of(param.pattern, case.dims)) for param in self.present(case)]
        if self.sizes.scratch:
            counts.append(math.prod(case.dims[name] for name in self.sizes.scratch))
        return counts

    def kind(self, case: Case) -> str:
        """What a pass must share with a call, apart from the class of its shape, to admit it."""
        parts = [
            f"{name}:{'int64' if dtype == 'int32' and name in self.either_width else dtype}"
            for name, dtype in case.dtypes.items()
        ]
        for option in self.options:
            value = case.options[option.name]
            if isinstance(option.role, Choice):
                parts.append(f"{option.name}={value!r}")
            elif (
                isinstance(option.role, Switch) and not isinstance(option.role, Defaulted) and value != option.role.off
            ):
                parts.append(f"{option.name}=on")
        if case.autocast:
            parts.append(f"autocast={case.autocast}")
        if case.grad:
            parts += [f"grad({p.name})" for p in self.tensors if p.usually_frozen and p.name in case.grad]
        return " ".join([*parts, "grad" if case.grad else "no_grad"])

    def shape_class(self, dims: Dims) -> str:
        """One word a width: kernels take different paths for ragged rows and for rows wider than a block."""
        return " ".join(_width_class(dims[name]) for name in self.widths if name in dims)

    def describe(self) -> str:
        shapes = {param.name: show(param.pattern) for param in self.tensors}
        words = [
            name + shapes.get(name, "") + ("" if p.default is p.empty else f"={p.default!r}")
            for name, p in self.signature.parameters.items()
        ]
        return f"{self.name}({', '.join(words)})"


def _width_class(width: int) -> str:
    parity = "odd" if width % 2 else "even" if width % 8 else "aligned"
    return f"wide-{parity}" if width > WIDE else parity
