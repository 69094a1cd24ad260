"""The forward and backward of `experts` as two functions, for compiled code. The backward sorts the choices again."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from popcorn.backends.popcorn.routed import mixture
from popcorn.backends.popcorn.routed.mixture import Inputs
from popcorn.backends.popcorn.routed.products import TritonProducts
from popcorn.declare.spec import Arguments
from popcorn.declare.split import Backward, Names, Split
from popcorn.kernels.linear._experts import Gate


def _parts(given: Arguments) -> tuple[Inputs, Gate]:
    return Inputs._make(map(given.get, Inputs._fields)), Gate._make(given[name] for name in Gate._fields)


def _forward(given: Arguments, needed: Names) -> tuple[Sequence[Tensor], Sequence[Any]]:
    y, projected, _ = mixture.forward(TritonProducts, *_parts(given), True)
    return [y], [projected]


def _residuals(given: Arguments, needed: Names) -> list[Tensor]:
    inputs, _ = _parts(given)
    return [inputs.x.new_empty((inputs.choices.numel(), inputs.gate_up_weight.shape[1]), dtype=inputs.dtype)]


def _backward(step: Backward) -> dict[str, Any]:
    (inputs, gate), (projected,) = _parts(step.arguments), step.residuals
    routing = inputs.routing(TritonProducts.height(inputs.tiles(projected.dtype, True)))
    wanted = [name in step.needed for name in Inputs._fields]
    found = mixture.backward(TritonProducts, inputs, gate, projected, routing, step.upstream[0], wanted)
    return dict(zip(Inputs._fields, found, strict=True))


SPLIT = Split(_forward, _residuals, lambda needed: Inputs._fields, _backward)
