"""Recognises RMS and layer norms."""

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from popcorn.hf.norms import NormForm, norm_forward
from popcorn.hf.probe import alike, observe, rows, tensor
from popcorn.hf.replica import replica, settings_of, shapes_of
from popcorn.hf.swap import stock_class

_ANY_WIDTH = 24
_OTHER_AXES = (nn.GroupNorm, nn.modules.batchnorm._NormBase, nn.LocalResponseNorm)
_MOST_WEIGHTS = 2**16


def form_of(module: Any) -> NormForm | str | None:
    stock, shapes = stock_class(module), shapes_of(module)
    named = "norm" in stock.__name__.lower() or any("eps" in name for name in settings_of(module))
    alone = not any(shapes_of(inner) for child in module.children() for inner in child.modules())
    small = len(shapes) <= 2 and all(math.prod(shape) <= _MOST_WEIGHTS for shape in shapes.values())
    if not (named and alone and small) or isinstance(module, _OTHER_AXES):
        return None
    copy = replica(module)
    width = next(iter(shapes.values()), None) or getattr(module, "normalized_shape", None) or _ANY_WIDTH
    shape = (width,) if isinstance(width, int) else tuple(width)
    gated = list(inspect.signature(stock.forward).parameters)[2:3] in (["gate"], ["z"], ["g"])
    calls = [[rows(*leading, *shape) for _ in range(1 + gated)] for leading in ((), (1,), (3,), (2, 3))]
    trials = [(call, truth) for call in calls if (truth := _seen(stock.forward, copy, call))]
    for form in _candidates(copy, stock, gated, shape[-1]) if trials else ():
        if all(alike(_seen(norm_forward(stock, False, form), copy, call), truth) for call, truth in trials):
            narrow = [each.detach().bfloat16() for each in trials[0][0]]
            mixed = observe(lambda: stock.forward(copy.float(), *narrow), ())  # noqa: B023
            return form._replace(promotes=mixed is not None and mixed[0].dtype is torch.float32)
    return "it is none of the known norms"


def _seen(forward: Any, norm: Any, call: list[torch.Tensor]) -> list[torch.Tensor] | None:
    return observe(lambda: tensor(forward(norm, *call)), [*call, *norm.parameters()])


def _candidates(norm: Any, stock: Any, gated: bool, width: int) -> Iterator[NormForm]:
    settings, names = settings_of(norm), [*shapes_of(norm), None, None]
    written = (value for value in inspect.unwrap(stock.forward).__code__.co_consts if type(value) is float)
    epsilons: list[Any] = [
        *(name for name in settings if "eps" in name),
        *(value for value in written if 0 < value < 1e-2),
    ]
    counts = [value for name, value in settings.items() if "group" in name and type(value) is int and value > 0]
    groups = sorted({1, *(each for count in counts if width % count == 0 for each in (count, width // count))})
    if gated:
        kinds = [(False, 0.0, gate, count) for count in groups for gate in ("swish", "sigmoid", "before")]
    else:
        offsets = (0.0, 1.0) if names[0] else (0.0,)
        kinds = [(centred, offset, "", count) for count in groups for centred in (False, True) for offset in offsets]
    for eps, (centred, offset, gate, count) in itertools.product(epsilons, kinds):
        yield NormForm(eps, offset, False, centred, names[0], names[1], gate, count)
