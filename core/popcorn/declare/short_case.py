"""The case at which a call is checked on first use: its own widths, dtypes and options, and a short length."""

from collections.abc import Iterator

from popcorn.declare.case import Case
from popcorn.declare.options import Switch
from popcorn.declare.plan import dims_for
from popcorn.declare.spec import WIDE, Dims, OpSpec

# Three rows that each cross a tile's edge; then fewer, where each token takes much memory.
TOKENS = (390, 39)
# The judge needs about a hundred bytes for each.
MOST_ELEMENTS = 2**24
_NARROWEST = 16


def short_case(spec: OpSpec, call: Case) -> Case | None:
    """Calls that differ only in their lengths share it. None if the op's rules leave no such case."""
    # A window of real size would hide nothing at this length.
    counts = [o for o in spec.options if o.integer and isinstance(o.role, Switch) and o.name not in spec.sized_by]
    short = {o.name: o.role.on for o in counts if isinstance(o.role, Switch) and call.options[o.name] != o.role.off}
    like = call._replace(options=call.options | short)
    cases = (like._replace(dims=dims) for dims in _ever_smaller(spec, like))
    return next((case for case in cases if sum(spec.element_counts(case)) <= MOST_ELEMENTS), None)


def _ever_smaller(spec: OpSpec, call: Case) -> Iterator[dict[str, int]]:
    """Fewer tokens first. Then large matrices lose their shorter side, since kernels tile the longer one."""
    fixed = spec.fixed_dims(call.dims)
    yield from filter(None, (_dims(spec, call, tokens, fixed) for tokens in TOKENS))
    dims = _dims(spec, call, TOKENS[-1], fixed)
    while dims:
        halves = (
            _dims(spec, call, TOKENS[-1], fixed | {name: _halved(dims[name])}) for name in _to_narrow(spec, call, dims)
        )
        if dims := next((each for each in halves if each and each != dims), None):
            fixed = spec.fixed_dims(dims)
            yield dims


def _to_narrow(spec: OpSpec, call: Case, dims: Dims) -> list[str]:
    """The fixed dims of its largest argument, the shortest first."""
    counts = spec.element_counts(call._replace(dims=dict(dims)))
    largest = max(zip(spec.present(call), counts, strict=False), key=lambda each: each[1])[0]
    names = {name for axis in largest.pattern for name in axis.needs()} - {*spec.lengths, *spec.sized_by}
    return sorted((name for name in names if dims[name] >= 2 * _NARROWEST), key=lambda name: (dims[name], name))


def _halved(size: int) -> int:
    return size // 16 * 8 + size % 8


def _dims(spec: OpSpec, call: Case, tokens: int, fixed: Dims) -> dict[str, int] | None:
    made = dims_for(spec, tokens, fixed)
    # A length that is also a width keeps its class.
    for name in set(spec.lengths) & set(spec.widths) & set(call.dims):
        made[name] = (WIDE if call.dims[name] > WIDE else 0) + made[name] // 8 * 8 + 8 + call.dims[name] % 8
    broadcast = {name: 1 for name, size in call.dims.items() if name.startswith("#") and size < call.dims[name[1:]]}
    dims = spec.fitted({name: broadcast.get(name, made[name]) for name in call.dims})
    alike = spec.shape_class(dims) == spec.shape_class(call.dims)
    return dims if alike and all(rule.holds(dims) for rule in spec.rules) else None
