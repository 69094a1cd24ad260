"""The least time that a case could take: its compulsory bytes and matrix FLOPs, over the device's rates."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from popcorn.bench.flop_formulas import formula_for
from popcorn.declare.case import Case, dtype_named
from popcorn.declare.plan import dims_for
from popcorn.declare.samples import draw
from popcorn.declare.shapes import shape_of
from popcorn.declare.spec import Dims, OpSpec

_TINY_TOKENS = 8


class Work(NamedTuple):
    """`flops` counts matrix products only, and is None where the reference cannot be traced for them."""

    bytes: int
    flops: int | None


class Rates(NamedTuple):
    bytes_per_us: float
    flops_per_us: float | None
    source: str

    def floor_us(self, work: Work) -> float:
        computing = work.flops / self.flops_per_us if work.flops and self.flops_per_us else 0.0
        return max(work.bytes / self.bytes_per_us, computing)


_MEASURED = "measured on this GPU model with torch 2.11, from a copy and a bf16 matrix product"
DEVICE_RATES = {
    "NVIDIA H200": Rates(4.19e6, 823e6, _MEASURED),
    "NVIDIA H100 80GB HBM3": Rates(3.04e6, 798e6, _MEASURED),
}


def floor_us(spec: OpSpec, case: Case, device_name: str) -> float | None:
    """None where the device's rates are unknown; `best_seen` can stand in for them."""
    rates = DEVICE_RATES.get(device_name)
    return rates.floor_us(work_of(spec, case)) if rates else None


def best_seen(timed: Iterable[tuple[Work, float]]) -> Rates | None:
    """The highest rates among one device's timings, in microseconds. The device's own may be higher."""
    timed = [(work, us) for work, us in timed if us > 0 and work.bytes]
    if not timed:
        return None
    flops = max((work.flops / us for work, us in timed if work.flops), default=None)
    return Rates(max(work.bytes / us for work, us in timed), flops, "the best rates in this device's own records")


def work_of(spec: OpSpec, case: Case) -> Work:
    return Work(compulsory_bytes(spec, case), matrix_flops(spec, case))


def compulsory_bytes(spec: OpSpec, case: Case) -> int:
    """Each input, output and gradient crosses the memory bus once."""
    sizes = {name: dtype_named(dtype).itemsize for name, dtype in case.dtypes.items()}
    present = spec.present(case)
    inputs = sum(
        math.prod(shape_of(p.pattern, case.dims)) * sizes[p.name] * (1 + (p.name in case.grad)) for p in present
    )
    # A declaration gives no output's dtype, and may name a size that no argument has.
    itemsize = min((sizes[p.name] for p in present if p.floating), default=1)
    certain = [pattern for place, pattern in enumerate(spec.returns) if place not in spec.optional_returns]
    known = [pattern for pattern in certain if all(axis.needs() <= case.dims.keys() for axis in pattern)]
    outputs = sum(math.prod(shape_of(pattern, case.dims)) for pattern in known) * itemsize
    return inputs + outputs * (2 if case.grad else 1)


class _Product(NamedTuple):
    """Its backward is one more product of its size for each of the `learning` factors, which need a gradient."""

    flops: int
    learning: int


class _Law(NamedTuple):
    """A reference's products at `dims`, and for each dim the power with which each product grows."""

    dims: Dims
    products: list[_Product]
    powers: dict[str, list[float]]


_laws: dict[tuple[Any, ...], _Law | None] = {}


def matrix_flops(spec: OpSpec, case: Case) -> int | None:
    """By formula, or scaled up from tiny runs of the reference. Meta tensors would cost seconds of imports."""
    if formula := formula_for(spec):
        return formula(case)
    if spec.empty_results:
        return None
    wanted = case.grad or tuple(p.name for p in spec.present(case) if p.floating and not p.usually_frozen)
    key = (spec.reference, tuple(case.dtypes), repr(case.options), wanted)
    if key not in _laws:
        _laws[key] = _find_law(spec, case._replace(grad=wanted))
    if (law := _laws[key]) is None:
        return None
    growth = {name: case.dims[name] / size for name, size in law.dims.items() if case.dims[name] != size}
    if law.products and not growth.keys() <= law.powers.keys():
        return None
    total = 0.0
    for place, product in enumerate(law.products):
        flops = product.flops * math.prod(factor ** law.powers[name][place] for name, factor in growth.items())
        # A reference computes every pair of positions and masks half of them, which a kernel skips.
        pairs = any(law.powers[name][place] > 1 for name in spec.lengths if name in law.powers)
        share = 0.5 if case.options.get("causal", pairs) else 1.0
        total += flops * share * (1 + product.learning * bool(case.grad))
    return round(total)


def _find_law(spec: OpSpec, case: Case) -> _Law | None:
    """Doubles each dim in turn. One that a rule holds back is tried again after the others."""
    small = dims_for(spec, _TINY_TOKENS, spec.sizes.checks.get("aligned") or {})
    # A check's lengths cross a kernel's blocks, and would take seconds here once each is doubled.
    small |= {name: min(small[name], _TINY_TOKENS) for name in spec.lengths if name not in spec.widths}
    dims = spec.fitted({name: size if name in spec.sized_by else small[name] for name, size in case.dims.items()})
    if (before := _products(spec, case._replace(dims=dims))) is None:
        return None
    law = _Law(dims, before, {})
    for name in [*dims, *dims] if before else ():
        doubled = dims | {name: 2 * dims[name]}
        after = None if name in (*law.powers, *spec.sized_by) else _products(spec, case._replace(dims=doubled))
        if after is not None and len(after) == len(before):
            powers = [math.log2(new.flops / old.flops) for old, new in zip(before, after, strict=True)]
            if all(power.is_integer() for power in powers):
                law.powers[name], dims, before = powers, doubled, after
    return law


def _products(spec: OpSpec, case: Case) -> list[_Product] | None:
    # Not every reference, least of all a user's, takes every size.
    with contextlib.suppress(Exception):
        if all(rule.holds(case.dims) for rule in spec.rules):
            floats = {param.name: "float32" for param in spec.present(case) if param.floating}
            arguments = draw(spec, case._replace(dtypes=case.dtypes | floats), torch.device("cpu"))
            for name in case.grad:
                arguments[name].requires_grad_()
            recorder = _Recorder()
            with torch.enable_grad(), recorder:
                spec.call(spec.reference, arguments)
            return recorder.products
    return None


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.products: list[_Product] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and skipping would import the compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            self._add(result.numel() * args[-1].shape[-2], *args[-2:])
        elif name == "_scaled_dot_product_flash_attention_for_cpu":
            query, key, value = args[:3]
            self._add(query.numel() * key.shape[-2], query, key)
            self._add(result[0].numel() * key.shape[-2], query, value)
        elif name in ("convolution", "linalg_solve_triangular"):
            raise NotImplementedError(f"{name} is matrix work too, so a count without it would be wrong")
        return result

    def _add(self, multiplications: int, left: torch.Tensor, right: torch.Tensor) -> None:
        if multiplications:
            self.products.append(_Product(2 * multiplications, left.requires_grad + right.requires_grad))
