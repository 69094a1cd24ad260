"""The cases of an op that are worth checking and timing, most useful first."""

import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from popcorn.declare.case import Case
from popcorn.declare.domains import Boundaries, Labels
from popcorn.declare.options import Choice, Defaulted, Free, Random, Switch
from popcorn.declare.spec import FAR, HUGE, WIDE, Dims, OpSpec, OptionParam, TensorParam, Use
from popcorn.errors import DeclarationError

# name: (tokens, width). No width but the vocabulary-sized ones fills a power of two, so padding lanes always exist.
CHECK_SHAPES = {
    "aligned": (39, 328),
    "odd": (39, 17),
    "long": (2115, 136),
    "broad": (6, 12296),
    "wide": (3, 102400),
    "wide-odd": (3, 65537),
    "widest": (3, 262144),
    "many": (2**17 + 3, 64),
    "far": (FAR, 64),
}
# The far length of an op whose reference may be a token loop or quadratic.
GPU_COSTLY_FAR, CPU_COSTLY_FAR = 2**13 + 67, 2**12 + 67
CPU_FAR_WIDTH = 16
GPU_TOKENS = (1, 16, 256, 1024, 4096, 16384)
GPU_ELEMENTS = {"bfloat16": HUGE, "float32": 2**28}
CPU_MOST_TOKENS = 1024
CPU_ELEMENTS = 2**23
DEFAULT_WIDTHS = (1024, 4096)


class Planned(NamedTuple):
    """A `thorough` case is tried under every hazard. Lower tiers matter more."""

    case: Case
    tier: int
    thorough: bool = False
    timed: bool = False


class Precision(NamedTuple):
    """The dtypes of the first tensor, of the other activations and of the parameters."""

    first: str
    activations: str
    parameters: str
    autocast: str | None = None


def _plain(dtype: str, autocast: str | None = None) -> Precision:
    return Precision(dtype, dtype, dtype, autocast)


def plan(spec: OpSpec, device_type: str) -> list[Planned]:
    """Deterministic, so that a prefix of it is the same subsample every time."""
    gpu = device_type != "cpu"
    unique: dict[str, Planned] = {}
    for item in sorted([*_checks(spec, gpu), *_timings(spec, gpu)], key=lambda item: item.tier):
        if _valid(spec, item.case):
            unique.setdefault(repr(item.case), item)
    return list(unique.values())


def check_cases(spec: OpSpec, device_type: str) -> list[Planned]:
    return [item for item in plan(spec, device_type) if item.thorough or not item.timed]


def _valid(spec: OpSpec, case: Case) -> bool:
    return all(rule.holds(case.dims) for rule in spec.rules)


def _checks(spec: OpSpec, gpu: bool) -> Iterator[Planned]:
    main, *others = map(_plain, ("bfloat16", "float32", "float16") if gpu else ("float32", "bfloat16", "float16"))
    mixed = _mixed(spec, gpu)
    usual, *unusual = _settings(spec)
    models_are_wide = any(size > WIDE for model in spec.sizes.models for size in model.values())

    def both(tier: int, shape: str, precision: Precision, setting: dict[str, Any]) -> Iterator[Planned]:
        if (dims := _check_dims(spec, shape)) is not None:
            for grad in (False, True):
                yield Planned(make_case(spec, dims, precision, setting, grad), tier, thorough=True, timed=tier == 0)

    def backward(tier: int, shape: str, precision: Precision) -> Iterator[Planned]:
        return (item for item in both(tier, shape, precision, usual) if item.case.grad)

    yield from both(0, "aligned", main, usual)
    yield from both(1, "odd", main, usual)
    yield from _far_checks(spec, gpu, main, usual)
    for use in spec.sizes.uses:
        for precision in (main, _plain("float16")) if gpu and use.float16 else (main,):
            for item in both(1, "aligned", precision, usual | dict(use.changes)):
                if use.grad or not item.case.grad:
                    yield item._replace(case=_as_used(item.case, use))
    yield from both(1 if models_are_wide else 2, "wide", main, usual)
    for use in spec.sizes.uses:
        for shape, (precision, projected) in itertools.product(use.mixed_at[: None if gpu else 1], _in_models(gpu)):
            for item in both(1, shape, precision, usual | dict(use.changes)):
                if use.grad or not item.case.grad:
                    dtypes = item.case.dtypes | dict.fromkeys(use.projected, projected)
                    autocast = precision.autocast if spec.follows_autocast else None
                    yield item._replace(case=_as_used(item.case._replace(dtypes=dtypes, autocast=autocast), use))
    for precision in (*others, *mixed):
        yield from both(2, "aligned", precision, usual)
    for setting in unusual:
        yield from both(2, "aligned", main, setting)
    for shape in ("long", "broad", "wide-odd", "widest"):
        yield from backward(2, shape, main)
    for precision in others:
        yield from both(3, "odd", precision, usual)
        yield from backward(3, "long", precision)
        if not (gpu and models_are_wide):
            yield from backward(3, "wide", precision)
        for setting in unusual:
            yield from both(3, "aligned", precision, setting)
    if any(param.usually_frozen for param in spec.tensors) and (dims := _check_dims(spec, "aligned")):
        case = make_case(spec, dims, main, usual, grad=True)
        everything = tuple(param.name for param in spec.present(case) if param.floating)
        yield Planned(case._replace(grad=everything), 3, thorough=True)
    if not gpu:
        return
    for shape in ("odd", "wide") if models_are_wide else ():
        for precision, setting in [*((p, usual) for p in (*others, *mixed)), *((main, s) for s in unusual)]:
            yield from both(3, shape, precision, setting)
    for precision in mixed[:1]:
        for setting in unusual:
            yield from both(3, "aligned", precision, setting)
    yield from _gpu_limits(spec, main, usual)


def _as_used(case: Case, use: Use) -> Case:
    return case._replace(dtypes={name: "float32" if name in use.float32 else d for name, d in case.dtypes.items()})


def _in_models(gpu: bool) -> Iterator[tuple[Precision, str]]:
    """The precision of a model's residual stream and weights, and the dtype that its linear layers return."""
    pairs = [*itertools.product(("bfloat16", "float32"), ("bfloat16", None, "float16"))]
    for weights, autocast in [*pairs, ("float16", None), ("float16", "float16")] if gpu else pairs[:1]:
        projected = autocast or weights
        # The stream starts in the weights' dtype, and adding a branch of another one widens it.
        for stream in dict.fromkeys((weights, weights if projected == weights else "float32")):
            yield Precision(stream, stream, weights, autocast), projected


def _far_checks(spec: OpSpec, gpu: bool, precision: Precision, usual: dict[str, Any]) -> Iterator[Planned]:
    """The usual call with and without gradients, as far as the op's own uses leave room among three."""
    own = [use for use in spec.sizes.uses if use.far is not None]
    for use in [*[Use({}), Use({}, grad=False)][: max(0, 3 - len(own))], *own]:
        like = make_case(spec, dims_for(spec, 1, {}), precision, usual | dict(use.changes), use.grad)
        for case in far_cases(spec, _as_used(like, use), "cuda" if gpu else "cpu", use.far):
            yield Planned(case, 1)


def far_cases(spec: OpSpec, like: Case, device_type: str, changes: Dims | None = None) -> list[Case]:
    """Thin cases of the same kind as `like`, which reach the positions and indices of real models. Usually one."""
    checks, gpu = spec.sizes.checks, device_type != "cpu"
    if (declared := checks.get("far", {})) is None:
        return []
    given = {**declared, **(changes or {})}
    # A GPU has compiled its kernels for these already.
    known = checks.get("long") or checks.get("aligned") or {}
    width = CHECK_SHAPES["far"][1] if gpu else CPU_FAR_WIDTH
    full = spec.fixed_dims({**_fixed_dims(spec, width), **spec.with_added_dims(known)})
    thin = {name: min(size, width if name in spec.widths else 2) for name, size in full.items()}
    preferred = (full, thin) if gpu and known else (thin, full)
    most = GPU_ELEMENTS["float32"] if gpu else 4 * CPU_ELEMENTS

    def sized(lengths: Dims) -> list[Case]:
        every = ({**fixed, **lengths, **{name: like.dims[name] for name in spec.sized_by}} for fixed in preferred)
        cases = [like._replace(dims=spec.fitted(_in_order(like.dims, dims))) for dims in every]
        valid = [case for case in cases if _valid(spec, case)]
        return sorted(valid, key=lambda case: max(most, *spec.element_counts(case)))[:1]

    found = [case for lengths in _far_lengths(spec, gpu) for case in sized({**lengths, **given})]
    reached = [_check_dims(spec, "wide") or {}, *(case.dims for case in found)]
    for param in spec.present(like):
        if isinstance(labels := param.domain, Labels) and all(d.get(labels.classes, 0) <= WIDE for d in reached):
            few = {name: size for name, size in dims_for(spec, 39, {}).items() if name in spec.lengths}
            found += sized({**few, labels.classes: FAR + 5})
    return found


def _far_lengths(spec: OpSpec, gpu: bool) -> Iterator[Dims]:
    """One long sequence. Where nothing says which of the lengths is the sequence, each after the batch has its turn."""
    if spec.sizes.lengths is None:
        short, choices = dict.fromkeys(spec.lengths, 1), [[name] for name in spec.lengths[1:] or spec.lengths]
    else:
        short = dict(spec.sizes.lengths(251))
        choices = [[name for name, size in short.items() if size == max(short.values())]]
    packed = {param.pattern[0].name: 2 for param in spec.tensors if isinstance(param.domain, Boundaries)}
    for names in choices:
        tokens = CHECK_SHAPES["far"][0] if spec.rows in names else GPU_COSTLY_FAR if gpu else CPU_COSTLY_FAR
        yield dict.fromkeys(spec.lengths, 1) | short | dict.fromkeys(names, tokens) | packed


def _gpu_limits(spec: OpSpec, precision: Precision, setting: dict[str, Any]) -> Iterator[Planned]:
    """More rows than a launch grid's second axis holds, and more elements than a 32-bit offset reaches."""
    if (dims := _check_dims(spec, "many")) is not None:
        yield Planned(make_case(spec, dims, precision, setting, grad=True), 2)
    if spec.rows is None or not spec.sizes.models or spec.sizes.checks.get("huge", {}) is None:
        return
    sample = make_case(spec, dims_for(spec, 4096, spec.sizes.models[0]), precision, setting, grad=False)
    tokens = (HUGE * 4096 // max(spec.element_counts(sample)) // 1024 + 1) * 1024
    for grad in (False, True):
        yield Planned(make_case(spec, dims_for(spec, tokens, spec.sizes.models[0]), precision, setting, grad), 2)


def _timings(spec: OpSpec, gpu: bool) -> Iterator[Planned]:
    models = list(spec.sizes.models) or [_fixed_dims(spec, width) for width in DEFAULT_WIDTHS]
    usual, plain = _settings(spec)[0], Use({}, tokens=spec.sizes.tokens or GPU_TOKENS)
    sweeps: list[tuple[int, Dims, str, Use]]
    if gpu:
        sweeps = [(min(place, 2), model, "bfloat16", plain) for place, model in enumerate(models)]
        sweeps += [(2, models[0], "float32", plain._replace(tokens=plain.tokens[1::2]))]
        sweeps += [(1, models[0], "bfloat16", use) for use in spec.sizes.uses]
    else:
        small = min(models, key=lambda model: sorted(model.values(), reverse=True))
        sweeps = [(0, small, "float32", plain), (2, small, "bfloat16", plain)]
        sweeps += [(1, small, "float32", use) for use in spec.sizes.uses]
    for tier, model, dtype, use in sweeps:
        counts = [tokens for tokens in use.tokens if gpu or tokens <= CPU_MOST_TOKENS]
        for tokens in counts if spec.lengths else counts[:1]:
            for grad in (False, True)[: 1 + use.grad]:
                case = make_case(spec, dims_for(spec, tokens, model), _plain(dtype), usual | dict(use.changes), grad)
                if max(spec.element_counts(case)) <= (GPU_ELEMENTS[dtype] if gpu else CPU_ELEMENTS):
                    yield Planned(_as_used(case, use), tier, timed=True)


def _mixed(spec: OpSpec, gpu: bool) -> list[Precision]:
    halves = ("bfloat16", "float16")
    weights = [Precision(half, half, "float32") for half in halves]
    if spec.follows_autocast:
        autocast = [_plain("float32", half) for half in halves]
        return [*autocast, weights[0]._replace(autocast="bfloat16"), weights[0]]
    # A bf16 branch beside an fp32 residual stream is what GPU autocast leaves.
    return [*weights, Precision("bfloat16", "float32", "float32")] if gpu else weights


def _settings(spec: OpSpec) -> list[dict[str, Any]]:
    """The defaults, each change alone, then all changes at once. True or False marks an optional tensor's presence."""
    values: dict[str, list[Any]] = {option.name: _option_values(spec, option) for option in spec.options}
    for param in spec.tensors:
        if param.optional:
            values[param.name] = [param.default is not None, param.default is None]
    usual = {name: choices[0] for name, choices in values.items()}
    alone = [usual | {name: value} for name, choices in values.items() for value in choices[1:]]
    return [usual, *alone, {name: choices[-1] for name, choices in values.items()}]


def _option_values(spec: OpSpec, option: OptionParam) -> list[Any]:
    given = [] if option.default is inspect.Parameter.empty else [option.default]
    match option.role:
        case Free(probe=probe):
            return given or [probe]
        case Defaulted(off=off):
            return given or [off]
        case Random(off=off):
            return [off]
        case Switch(off=off, on=on):
            return [on, off] if given and given[0] != off else [off, on]
        case Choice(values=values) if given or values:
            return [*given, *(value for value in values if value not in given)]
    raise DeclarationError(
        f"{spec.name}: Popcorn cannot guess a value for {option.name!r}. Pass your own inputs, or declare some: "
        f"register_kernel(options={{{option.name!r}: Choice((...,))}})"
    )


def _check_dims(spec: OpSpec, shape: str) -> Dims | None:
    tokens, width = CHECK_SHAPES[shape]
    fixed = spec.sizes.checks.get(shape, _fixed_dims(spec, width))
    if fixed is None:
        return None
    flat = bool(spec.widths) and spec.widths[0] in spec.lengths
    return dims_for(spec, width if flat else tokens, fixed)


def _fixed_dims(spec: OpSpec, width: int) -> Dims:
    """Only the first width grows, so that a matrix over two widths stays small."""
    fixed = {name: 3 + 2 * place for place, name in enumerate(spec.dims) if name not in spec.lengths}
    for place, name in enumerate(name for name in spec.widths if name in fixed):
        fixed[name] = width if place == 0 else 16 + 8 * place + width % 2
    return spec.with_added_dims({name: size for name, size in fixed.items() if name not in spec.added_dims})


def dims_for(spec: OpSpec, tokens: int, fixed: Dims) -> dict[str, int]:
    if spec.sizes.lengths is not None:
        lengths = dict(spec.sizes.lengths(tokens))
    else:
        lengths = dict.fromkeys(spec.lengths, 1) | dict.fromkeys(spec.lengths[-1:], tokens)
        if len(spec.lengths) > 1 and tokens % 3 == 0:
            lengths |= {spec.lengths[0]: 3, spec.lengths[-1]: tokens // 3}
    return _in_order(spec.dims, {**_fixed_dims(spec, 64), **lengths, **spec.with_added_dims(fixed)})


def _in_order(names: Iterable[str], sizes: Dims) -> dict[str, int]:
    """A dim that may broadcast gets its full size."""
    return {name: sizes.get(name.removeprefix("#"), sizes[name]) for name in names}


def make_case(spec: OpSpec, dims: Dims, precision: Precision, setting: dict[str, Any], grad: bool) -> Case:
    present = [param for param in spec.tensors if not param.optional or setting[param.name]]
    used = {name for param in present for axis in param.pattern for name in axis.needs()} - set(spec.sized_by)
    from_options = {name: setting[name] for name in spec.sized_by}
    return Case(
        dims=spec.fitted(
            {name: size for name, size in spec.with_added_dims(dims).items() if name in used} | from_options
        ),
        dtypes={param.name: _dtype(spec, param, precision) for param in present},
        options={option.name: setting[option.name] for option in spec.options},
        grad=tuple(param.name for param in present if grad and param.floating and not param.usually_frozen),
        autocast=precision.autocast,
    )


def usual_case(spec: OpSpec, dims: Dims, dtype: str, grad: bool, changes: dict[str, Any] | None = None) -> Case:
    """The case with one floating dtype, and default options but for `changes`."""
    return make_case(spec, dims, _plain(dtype), _settings(spec)[0] | (changes or {}), grad)


def _dtype(spec: OpSpec, param: TensorParam, precision: Precision) -> str:
    if param is spec.tensors[0]:
        wanted = precision.first
    else:
        wanted = precision.activations if spec.has_length(param) and not param.usually_frozen else precision.parameters
    if param.dtypes is None:
        return wanted
    preferred = (wanted, "float32", "bfloat16", "float16", "float64", "int64", "int32", "bool", *sorted(param.dtypes))
    return next(name for name in preferred if name in param.dtypes)
