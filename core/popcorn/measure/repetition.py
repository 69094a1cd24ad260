"""Whether an implementation gives the same bits on each run. It bears on no verdict."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn.declare.case import Case
from popcorn.declare.spec import Arguments, OpSpec
from popcorn.measure.judge import trainable_in
from popcorn.measure.run import same_bits
from popcorn.measure.trial import as_outputs, autocast, neutral_modes, random_like

RUNS = 3


def repeats(spec: OpSpec, function: Callable[..., Any], case: Case, arguments: Arguments, device: torch.device) -> bool:
    trainable = trainable_in(spec, case)

    def results() -> list[Tensor]:
        copies = {name: value.detach().clone() for name, value in arguments.items() if isinstance(value, Tensor)}
        leaves = [copies[name].requires_grad_() for name in trainable]
        with autocast(device, case.autocast):
            outputs = as_outputs(spec.call(function, arguments | copies))
        used = [output for output in outputs if output.requires_grad]
        upstream = [random_like(output, seed) for seed, output in enumerate(used)]
        gradients = torch.autograd.grad(used, leaves, upstream, allow_unused=True) if used and leaves else ()
        return [each.detach() for each in (*outputs, *gradients) if each is not None]

    with neutral_modes(device):
        first = results()
        return all(all(map(same_bits, first, results())) for _ in range(RUNS - 1))
