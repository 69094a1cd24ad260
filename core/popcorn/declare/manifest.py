"""What a backend offers and what it cannot take, as data that needs no import of its library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from popcorn.declare.case import Case

KERNEL_FLOATS = ("bfloat16", "float16", "float32")


class Limit(NamedTuple):
    """A condition on the call. `reason` completes "<implementation> ...", in selection, `explain` and errors."""

    reason: str
    allows: Callable[[Case], bool]


class Caution(Limit):
    """For a fault that reaches past its failed records. Dispatch stays away, but forcing and measuring go ahead."""


def at_most(dim: str, size: int) -> Limit:
    return Limit(f"needs {dim} <= {size}", lambda case: case.dims[dim] <= size)


def multiple_of(dim: str, factor: int) -> Limit:
    return Limit(f"needs {dim} % {factor} == 0", lambda case: case.dims[dim] % factor == 0)


def frozen(*names: str) -> Limit:
    return Limit(f"has no gradient for {' or '.join(names)}", lambda case: set(names).isdisjoint(case.grad))


def same_dtype(*names: str) -> Limit:
    return Limit(f"needs one dtype for {', '.join(names)}", lambda case: len({case.dtypes[n] for n in names}) == 1)


def absent(name: str) -> Limit:
    return Limit(f"needs {name}=None", lambda case: name not in case.dtypes)


def option_is(name: str, value: object) -> Limit:
    return Limit(f"needs {name}={value!r}", lambda case: bool(case.options[name] == value))


FORWARD_ONLY = Limit("has no backward", lambda case: not case.grad)
USUAL_FLOATS = Limit(
    "needs float32, float16 or bfloat16",
    lambda case: all(dtype in KERNEL_FLOATS for dtype in case.dtypes.values() if "float" in dtype),
)


class Adapter(NamedTuple):
    """`entry` is "module:function" inside the backend's package. A `variant` is named "<backend>:<variant>".

    A `plain_torch` adapter needs neither the backend's library nor its devices, and has no `Split`.
    With `needs_device` it calls an operator that torch has only on those devices.
    `min_capability` is for one that needs a later GPU than the rest of its backend.
    """

    op: str
    entry: str
    limits: tuple[Limit, ...] = ()
    variant: str | None = None
    plain_torch: bool = False
    needs_device: bool = False
    min_capability: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Manifest:
    """A backend's `MANIFEST`, in `popcorn/backends/<name>/__init__.py`.

    `distributions` are the names under which its library is published, and `versions` a PEP 440 range.
    `any_op` names a function that builds an implementation from any op's declaration.
    `needs` maps a device type to a check that returns what this machine lacks, or None.
    An `interpretable` backend takes CPU tensors, and only those, under TRITON_INTERPRET=1.
    `fill` measures a `slow_to_compile` backend's rarer cases last.
    `splits` names a mapping from each of its ops to a `Split`. Without it, a compiled backward reruns the forward.
    `on_request` names a module whose import is slow or patches other libraries. Until something else has imported it,
    the backend runs only where it is named, or under POPCORN_<NAME>=1.
    `autotuned` names a package whose Triton kernels search for their tiles, which calls through Popcorn skip.
    `before_untuned` names a function that is called first, to rule out what else the package may choose by itself.
    """

    name: str
    distributions: tuple[str, ...]
    versions: str
    devices: tuple[str, ...]
    install: str
    adapters: tuple[Adapter, ...] = ()
    any_op: str | None = None
    limits: tuple[Limit, ...] = ()
    needs: Mapping[str, Callable[[], str | None]] = field(default_factory=dict)
    min_capability: tuple[int, int] = (0, 0)
    interpretable: bool = False
    slow_to_compile: bool = False
    splits: str | None = None
    on_request: str | None = None
    autotuned: str | None = None
    before_untuned: str | None = None
    max_capability: tuple[int, int] | None = None
