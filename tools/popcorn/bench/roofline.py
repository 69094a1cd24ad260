"""The least time that a case could take: its compulsory bytes and matrix FLOPs, over the device's rates."""

import contextlib
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from popcorn.declare.case import Case, dtype_named
from popcorn.declare.shapes import shape_of
from popcorn.declare.spec import Dims, OpSpec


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


_MEASURED = "a large copy and a large bf16 matrix product, timed on this model with torch 2.11"
DEVICE_RATES = {
    "NVIDIA H200": Rates(4.19e6, 783e6, _MEASURED),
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
    known = [pattern for pattern in spec.returns if all(axis.needs() <= case.dims.keys() for axis in pattern)]
    outputs = sum(math.prod(shape_of(pattern, case.dims)) for pattern in known) * itemsize
    return inputs + outputs * (2 if case.grad else 1)


class _Products(NamedTuple):
    forward: int
    backward: int


_traced: dict[tuple[Any, ...], _Products | None] = {}


def matrix_flops(spec: OpSpec, case: Case) -> int | None:
    """From the reference on meta tensors. An op without products is traced once, and one with rows once a model."""
    if getattr(spec, "empty_results", None):
        return None
    wanted = case.grad or tuple(p.name for p in spec.present(case) if p.floating and not p.usually_frozen)
    kind = (spec.reference, tuple(case.dtypes), repr(case.options), wanted)
    if kind in _traced:
        return None if _traced[kind] is None else 0
    dims, rows = dict(case.dims), 1
    if spec.rows in dims and all(rule.holds(dims | {spec.rows: 2}) for rule in spec.rules):
        rows, dims[spec.rows] = dims[spec.rows], 2
        scale = rows / 2
    else:
        scale = 1.0
    key = (*kind, *dims.items())
    if key not in _traced:
        _traced[key] = _trace(spec, case._replace(grad=wanted), dims)
    if (products := _traced[key]) is None:
        return None
    if not products.forward:
        _traced[kind] = products
    return round(scale * (products.forward + products.backward * bool(case.grad)))


def _trace(spec: OpSpec, case: Case, dims: Dims) -> _Products | None:
    arguments: dict[str, Any] = {param.name: None for param in spec.tensors} | case.options
    for param in spec.present(case):
        dtype = torch.float32 if param.floating else dtype_named(case.dtypes[param.name])
        empty = torch.empty(shape_of(param.pattern, dims), dtype=dtype, device="meta")
        arguments[param.name] = empty.requires_grad_(param.name in case.grad)
    # A user's reference may do anything that meta tensors cannot.
    with contextlib.suppress(Exception), torch.enable_grad(), _counter()() as counted:
        spec.call(spec.reference, arguments)
        share = 2 if counted.triangular or case.options.get("causal") else 1
        return _Products(counted.forward // share, counted.backward // share)
    return None


@functools.cache
def _counter() -> type[Any]:
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.flop_counter import flop_registry

    class Counter(TorchDispatchMode):
        """A product's backward is one more of its size for each factor that needs a gradient."""

        forward = backward = 0
        triangular = False

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            self.triangular |= func.overloadpacket in (torch.ops.aten.tril, torch.ops.aten.triu)
            if formula := flop_registry.get(func.overloadpacket):
                flops = formula(*args, **(kwargs or {}), out_val=result)
                factors = [each for each in args if isinstance(each, torch.Tensor) and each.dim() > 1][-2:]
                self.forward += flops
                self.backward += flops * sum(factor.requires_grad for factor in factors)
            return result

    return Counter
