"""Switches a model over if a small copy of it gives the same logits by steps, past padding and past its window."""

from typing import Any

import torch
from torch import Tensor

from popcorn.hf import swap
from popcorn.hf.attention import attention_forward
from popcorn.hf.decode import generating
from popcorn.hf.decode.conditions import base_of, obstacle
from popcorn.hf.decode.held import HELD, SWITCH, Held, Uncapturable
from popcorn.hf.decode.step import Start, Step
from popcorn.hf.decode.twin import ops_of
from popcorn.hf.layers import layers_of
from popcorn.hf.packing import cache_of
from popcorn.hf.probe import alike, observe, probing
from popcorn.hf.report import PatchReport
from popcorn.hf.rules.miniature import TOLERANCE, Miniature

_PROMPT, _STEPS = 5, 3


def apply(model: Any, name: str, report: PatchReport) -> None:
    try:
        if reason := obstacle(model):
            raise Uncapturable(reason)
        with probing(), torch.no_grad():
            defers = _may_defer_rotation(model)
    except Uncapturable as error:
        report.left.setdefault(SWITCH, {})[name] = str(error)
        return
    swap.extend(model, generating.methods if defers else generating.methods_rotating_apart)
    report.replaced.setdefault(SWITCH, []).append(name)
    report.decoding_ops.update(ops_of(base_of(model)))
    HELD[model] = Held(report)


def _may_defer_rotation(model: Any) -> bool:
    """Raises if the step is wrong either way."""
    small = Miniature(model, lambda real, copy: None, layers_of(base := base_of(model)))
    copy = small.copy.eval()
    ids, real, _ = small.batch(_PROMPT + _STEPS, -_STEPS - 2)
    positions = (real.cumsum(1) - 1).clamp(min=0)

    def call(first: int, last: int, cache: dict[str, Any]) -> dict[str, Any]:
        given = {"input_ids": ids[:, first:last], "position_ids": positions[:, first:last], "use_cache": True}
        return given | {"attention_mask": real[:, :last]} | cache

    def prompt() -> dict[str, Any]:
        result = copy(**call(0, _PROMPT, {}))
        return {name: value for name, value in result.items() if value is cache_of(result)}

    def stock() -> Tensor:
        cache = prompt()
        return torch.cat([copy(**call(at, at + 1, cache)).logits for at in range(_PROMPT, ids.shape[1])])

    def stepped(defers: bool) -> Tensor:
        step, logits = Step(start.layout, ids.shape[1]), []
        work = step.work(copy, defers, start)
        step.begin(start)
        for tokens in ids[:, _PROMPT:].split(1, 1):
            step.tokens.copy_(tokens)
            logits.append(work())
        return torch.cat(logits)

    if (truth := observe(stock, ())) is None:
        raise Uncapturable("a small copy of the model does not decode on a CPU")
    start = Start(call(_PROMPT, _PROMPT + 1, prompt()))
    for module, its_copy in small.copy_of.pairs():
        made = swap.recipe(module)
        if made[:1] == (attention_forward,):
            swap.swap(its_copy, swap.stock_class(its_copy), *made[:3], False, False)
        elif module is base:
            swap.swap(its_copy, swap.stock_class(its_copy), *made)
    for defers in (True, False):
        if alike(observe(lambda: stepped(defers), ()), truth, TOLERANCE):  # noqa: B023
            return defers
    raise Uncapturable("a small copy of the model decodes otherwise over a preallocated cache")
