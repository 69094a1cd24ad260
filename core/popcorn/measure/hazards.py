"""Derives, from an op's declaration, the calls on which fast kernels go wrong."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from popcorn.declare.case import Case
from popcorn.declare.domains import Domain
from popcorn.declare.options import Choice, Defaulted, Switch
from popcorn.declare.samples import draw_one, resize
from popcorn.declare.shapes import ROWS, place_of
from popcorn.declare.spec import Arguments, Dims, OpSpec
from popcorn.measure import layouts
from popcorn.measure.environment_hazards import surroundings
from popcorn.measure.trial import Trial, Upstream


def hazards(spec: OpSpec, case: Case, base: Trial, outputs: int) -> Iterator[Trial]:
    """Contract trials come first, so that a breach is not hidden behind a numeric failure."""
    yield from surroundings(base)
    yield from _input_layouts(spec, base)
    yield from _ranks(spec, case, base)
    if base.trainable:
        yield from _incoming_gradients(base, outputs)
    yield from _frozen_inputs(spec, case, base)
    yield from _options(spec, case, base)
    yield from _other_integers(spec, base)
    yield from _hard_values(spec, base)
    yield from _few_rows(spec, case, base)
    if not spec.follows_autocast:
        yield replace(base, name="under bf16 autocast", autocast="bfloat16")


def _laid_out(spec: OpSpec, arguments: Arguments, layout: layouts.Layout, chosen: slice = slice(None)) -> Arguments:
    names = [param.name for param in spec.tensors if arguments[param.name] is not None][chosen]
    return arguments | {name: layouts.rearranged(arguments[name], layout, at) for at, name in enumerate(names)}


def _input_layouts(spec: OpSpec, base: Trial) -> Iterator[Trial]:
    variants: list[tuple[str, layouts.Layout, slice]] = [
        ("inputs sliced from wider rows", layouts.sliced, slice(None)),
        ("inputs are aligned views of wider rows", layouts.padded, slice(None)),
        ("inputs misaligned", layouts.misaligned, slice(None)),
        ("inputs transposed", layouts.transposed, slice(None)),
        ("the first input takes every second column", layouts.stepped, slice(1)),
        ("the first input repeats one row by a zero stride", layouts.repeated, slice(1)),
    ]
    if len(spec.tensors) > 1:
        variants.append(("the later inputs take every second column", layouts.stepped, slice(1, None)))
    if base.arguments[spec.tensors[0].name].dim() > 2:
        variants.append(("inputs with two axes swapped in memory", layouts.swapped, slice(None)))
    for name, layout, chosen in variants:
        yield replace(base, name=name, arguments=_laid_out(spec, base.arguments, layout, chosen), contract=True)


def _ranks(spec: OpSpec, case: Case, base: Trial) -> Iterator[Trial]:
    if not case.dims.get(ROWS) or ROWS in spec.widths:
        return

    def with_leading(*leading: int) -> Arguments:
        arguments = resize(spec, base.arguments, case.dims | {ROWS: torch.Size(leading).numel()})
        for param in spec.present(case):
            if (place := place_of(param.pattern, ROWS)) is not None:
                shape = arguments[param.name].shape
                arguments[param.name] = arguments[param.name].view((*shape[:place], *leading, *shape[place + 1 :]))
        return arguments

    batched = with_leading(2, max(2, (case.dims[ROWS] + 1) // 2))
    yield replace(base, name="a batch dimension", arguments=batched)
    swapped = _laid_out(spec, batched, layouts.swapped)
    yield replace(base, name="batch and sequence swapped in memory", arguments=swapped, contract=True)
    yield replace(base, name="no leading dimension", arguments=with_leading())


def _weighted(gradient: Tensor, position: int) -> Tensor:
    if gradient.dim() == 0:
        return -gradient
    weights = torch.arange(len(gradient), device=gradient.device) % 4
    return gradient * weights.view(-1, *[1] * (gradient.dim() - 1))


def _incoming_gradients(base: Trial, outputs: int) -> Iterator[Trial]:
    def laid_out(layout: layouts.Layout) -> Upstream:
        return lambda gradient, position: layouts.rearranged(gradient, layout, position)

    def only(used: int) -> Upstream:
        return lambda gradient, position: gradient if position == used else None

    strided: dict[str, Upstream] = {
        "the incoming gradient of a sum": lambda gradient, _: gradient.new_ones(()).expand(gradient.shape),
        "the incoming gradient repeats one row": laid_out(layouts.repeated),
        "the incoming gradient has gaps": laid_out(layouts.stepped),
        "the incoming gradient is a slice": laid_out(layouts.sliced),
        "the incoming gradient is transposed": laid_out(layouts.transposed),
    }
    for name, upstream in strided.items():
        yield replace(base, name=name, upstream=upstream, contract=True)
    scaled: dict[str, Upstream] = {
        "the incoming gradient is weighted by row": _weighted,
        "the loss is scaled up": lambda gradient, _: gradient * (64 if gradient.dtype == torch.float16 else 2**16),
        "the loss is scaled down": lambda gradient, _: (
            gradient * 2.0 ** (-4 if gradient.dtype == torch.float16 else -12)
        ),
    }
    scaled |= {f"only output {used} is used": only(used) for used in range(outputs) if outputs > 1}
    for name, upstream in scaled.items():
        yield replace(base, name=name, upstream=upstream)


def _frozen_inputs(spec: OpSpec, case: Case, base: Trial) -> Iterator[Trial]:
    if len(base.trainable) > 1:
        for name in base.trainable:
            yield replace(base, name=f"only {name} is trainable", trainable=(name,))
    floats = tuple(p.name for p in spec.present(case) if base.arguments[p.name].is_floating_point())
    yield replace(base, name="trainable inputs under no_grad", trainable=floats, grad_enabled=False)


def _options(spec: OpSpec, case: Case, base: Trial) -> Iterator[Trial]:
    changed: Arguments = {}
    for option in spec.options:
        role, value = option.role, case.options[option.name]
        if isinstance(role, Defaulted):
            changed[option.name] = role.probe if value == role.off else role.off
        elif not isinstance(role, Choice) and not (isinstance(role, Switch) and value == role.off):
            # The caller may already use the probe, and then the usual value is the one that is news.
            usual = role.on if isinstance(role, Switch) else option.default
            changed[option.name] = usual if value == role.probe and isinstance(usual, int | float) else role.probe
    if not changed:
        return
    probed = case._replace(options=case.options | changed)
    arguments = base.arguments | changed
    for param in spec.present(case):
        if param.domain is not None and param.domain.follows_options:
            fresh = draw_one(spec, param, probed, base.device)
            arguments[param.name] = fresh.view(arguments[param.name].shape)
    yield replace(base, name=", ".join(f"{name}={value}" for name, value in changed.items()), arguments=arguments)


def _other_integers(spec: OpSpec, base: Trial) -> Iterator[Trial]:
    for name in spec.either_width:
        if (tensor := base.arguments[name]) is not None:
            for dtype in (dtype for dtype in (torch.int32, torch.int64) if dtype != tensor.dtype):
                yield replace(base, name=f"{name} in {dtype}", arguments=base.arguments | {name: tensor.to(dtype)})


def _hard_values(spec: OpSpec, base: Trial) -> Iterator[Trial]:
    variants: dict[str, Arguments] = defaultdict(dict)
    for param in spec.tensors:
        tensor = base.arguments[param.name]
        if param.domain is not None and tensor is not None and tensor.numel():
            for name, values in param.domain.hard_values(tensor, base.arguments).items():
                variants[name.replace("{name}", param.name)][param.name] = values
    if base.arguments[spec.tensors[0].name].numel():
        variants |= {name: make(base.arguments) for name, make in spec.hard_values.items()}
    for name, changed in variants.items():
        yield replace(base, name=name, arguments=base.arguments | changed, extreme=True)


def _few_rows(spec: OpSpec, case: Case, base: Trial) -> Iterator[Trial]:
    if not spec.lengths or 0 in case.dims.values():
        return
    single = case.dims | {name: 1 for name in case.dims if name.removeprefix("#") in spec.lengths}
    none = single | {spec.rows or spec.lengths[0]: 0}
    sizes: dict[str, Dims] = {"one token": spec.fitted(single), "no rows": spec.fitted(none)}
    for name, dims in sizes.items():
        if all(rule.holds(dims) for rule in spec.rules):
            yield replace(base, name=name, arguments=resize(spec, base.arguments, dims))


def other_values(spec: OpSpec, arguments: Arguments) -> Arguments:
    """Different values of the same shapes, and still in the op's domain."""
    changed = dict(arguments)
    for param in spec.tensors:
        if (tensor := arguments[param.name]) is not None and tensor.dim():
            changed[param.name] = (param.domain or Domain()).varied(tensor).contiguous()
    return changed
