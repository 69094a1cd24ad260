"""Makes one function of a `Split`, so that the judge can try what compiled code runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn.declare.spec import OpSpec
from popcorn.declare.split import Backward, Split
from popcorn.measure.trial import with_gaps


def joined(spec: OpSpec, split: Split) -> Callable[..., Any]:
    names = spec.positional + spec.keyword_only

    class Joined(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *values: Any) -> Any:
            given = dict(zip(names, values, strict=True))
            needed = tuple(name for name, wanted in zip(names, ctx.needs_input_grad, strict=True) if wanted)
            outputs, residuals = split.forward(given, needed)
            kept = split.keeps(needed)
            arguments = {name: None if isinstance(v, Tensor) and name not in kept else v for name, v in given.items()}
            saved = {at: outputs[at].detach() for at in kept if isinstance(at, int)}
            ctx.step = Backward(arguments, saved, residuals, (), needed)
            return tuple(outputs)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            found = split.backward(ctx.step._replace(upstream=upstream))
            return tuple(found.get(name) if name in ctx.step.needed else None for name in names)

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = Joined.apply(*args, *(kwargs[name] for name in spec.keyword_only))
        return with_gaps(outputs, spec.optional_returns[: len(spec.returns) - len(outputs)])

    return call
