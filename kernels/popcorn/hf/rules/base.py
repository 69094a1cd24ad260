"""Finds what a stack of decoder layers allows, by changing a miniature of it step by step.

What an attention's rotation, masks and layout mean shows only there: tables and masks come from the stack, and any
module in it may mix tokens.
"""

import dis
import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from popcorn.hf import attention, mask, norms, swap
from popcorn.hf.batch import UNDERSTOOD, Batch
from popcorn.hf.layers import DENSE, FLAT, PACKED, attentions_in, layers_of
from popcorn.hf.rebind import names_in, rebound
from popcorn.hf.rotation import HEAD_NORMS, ROTATION, STYLES
from popcorn.hf.rules import norm, rotary
from popcorn.hf.rules.miniature import Miniature, Prepare

_DIFFERS = "a small copy of the model computes otherwise with it"
_NOT_APART = "something in its layers mixes tokens, or knows their place in the batch"


@dataclass
class Survey:
    """`obstacles` has the reason against each of "rope", "norm_rope" and the layouts that does not hold."""

    obstacles: dict[str, str] = field(default_factory=dict)
    styles: dict[type[Any], rotary.Styles | str | None] = field(default_factory=dict)


def is_base(module: Any) -> bool:
    if "config" not in vars(module) or not layers_of(module):
        return False
    forward = swap.stock_class(module).forward
    masks = any(re.fullmatch("create_(?!bidirectional).*mask", name) for name in names_in(forward))
    return masks and {"input_ids", "attention_mask"} <= inspect.signature(forward).parameters.keys()


def keeps_state(stock: Any) -> bool:
    """Whether its forward sets attributes, which a stand-in would lose."""
    return any(each.opname == "STORE_ATTR" for each in dis.get_instructions(inspect.unwrap(stock.forward)))


def has_head_norms(module: Any, styles: rotary.Styles | str | None) -> bool:
    return styles == ((ROTATION, "halves"),) and all(module._modules.get(name) for name in HEAD_NORMS)


def survey(base: Any, prepare: Prepare) -> Survey:
    kinds = {swap.stock_class(each) for layer in layers_of(base) for each in attentions_in(layer)}
    found = Survey(styles={kind: rotary.styles_of(kind) for kind in kinds})
    small = Miniature(base, prepare, layers_of(base))
    reason = "it is too large to probe" if small.is_too_large() else _Trials(small, found).run()
    if reason:
        found.obstacles = dict.fromkeys(("rope", "norm_rope", DENSE, PACKED, FLAT), reason)
    return found


class _Trials:
    def __init__(self, small: Miniature, found: Survey) -> None:
        self.small, self.base, self.styles, self.obstacles = small, small.copy, found.styles, found.obstacles
        self.attentions = [each for layer in small.kept for each in attentions_in(layer)]

    def run(self) -> str | None:
        ids, real, labels = self.small.batch(7, 6, -5)
        rows = {"input_ids": ids[:2], "use_cache": False}
        packed = rows | {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1], [0, 1, 0, 1, 2, 3, 4]])}
        padded = [{"input_ids": ids, "attention_mask": real, "use_cache": False}]
        if "section" in str(getattr(self.base.config, "rope_parameters", "")):
            padded += [padded[0] | {"position_ids": torch.randint(9, (axes, *ids.shape))} for axes in (3, 4)]
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)

        def labelled(given: dict[str, Any]) -> Tensor:
            return self._hidden(given)[targets != -100]

        def flat(given: dict[str, Any]) -> Tensor:
            batch = Batch(self.base, given, ids, targets, True, True)
            return batch.for_head(self._hidden(batch.given), True)[0]

        self._watch()
        dense_truth, packed_truth = (self.small.observe(lambda: self._hidden(each)) for each in (rows, packed))  # noqa: B023
        truths = [(each, self.small.observe(lambda: labelled(each))) for each in padded]  # noqa: B023
        truths = truths[:1] + [each for each in truths[1:] if each[1]]
        for module in self.attentions:
            del module.forward
        if dense_truth is None:
            return "a small copy of the model does not run on a CPU"

        def dense(steps: list[str]) -> bool:
            self._apply(steps)
            return self.small.repeats(lambda: self._hidden(rows), dense_truth)

        # Most models allow all three, which one run shows.
        wanted = [step for step in ("rope", "norm_rope", DENSE) if step not in self.obstacles]
        if not dense(wanted):
            kept: list[str] = []
            for step in wanted:
                kept += [step] if dense([*kept, step]) else []
            self.obstacles |= dict.fromkeys({*wanted} - {*kept}, _DIFFERS)
            self._apply(kept)
        if DENSE in self.obstacles:
            self.obstacles |= dict.fromkeys((PACKED, FLAT), self.obstacles[DENSE])
            return None
        if not self.small.repeats(lambda: self._hidden(packed), packed_truth):
            self.obstacles[PACKED] = _NOT_APART
        # Such a count may matter only thousands of tokens in.
        counts = any("arange" in names_in(kind.forward) for kind in self.styles)
        if counts or not all(self.small.repeats(lambda: flat(given), truth) for given, truth in truths):  # noqa: B023
            self.obstacles[FLAT] = _NOT_APART
        return None

    def _hidden(self, given: dict[str, Any]) -> Tensor:
        hidden: Tensor = self.base(**given)[0]
        return hidden

    def _watch(self) -> None:
        """Sees what the attentions hand on, since some of it changes nothing in a short batch or in a reference."""

        def rotation(own: Any, style: str) -> Any:
            def watched(*args: Any, **kwargs: Any) -> Any:
                cos = args[1 if STYLES[style].alone else 2]
                if STYLES[style].reads_both_halves and not torch.equal(*cos.chunk(2, -1)):
                    self.obstacles |= dict.fromkeys(("rope", "norm_rope"), "its tables do not hold each angle twice")
                return own(*args, **kwargs)

            return watched

        def function(own: Any, *args: Any, **options: Any) -> Any:
            if unknown := [
                name
                for name in options.keys() - UNDERSTOOD - {"s_aux", "cache_position"}
                if torch.is_tensor(options[name])
            ]:
                self.obstacles[DENSE] = f"its attention takes {min(unknown)}"
            return own(*args, **options)

        for module in self.attentions:
            stock = swap.stock_class(module)
            names, styles = inspect.unwrap(stock.forward).__globals__, self.styles[stock]
            others = {name: rotation(names[name], style) for name, style in (styles if type(styles) is tuple else ())}
            module.forward = rebound(stock.forward, **others, **attention.through(stock, function)).__get__(module)

    def _apply(self, steps: list[str]) -> None:
        for module in self.attentions:
            swap.restore(module)
            stock = swap.stock_class(module)
            styles = self.styles[stock] if "rope" in steps and type(self.styles[stock]) is tuple else ()
            fused = "norm_rope" in steps and has_head_norms(module, styles)
            for each in (module._modules[name] for name in HEAD_NORMS if fused):
                if not swap.is_swapped(each) and isinstance(form := norm.form_of(each), norms.NormForm):
                    swap.swap(each, swap.stock_class(each), norms.norm_forward, False, form)
            swap.swap(module, stock, attention.attention_forward, styles, DENSE in steps, False, fused)
        swap.restore(self.base)
        swap.swap(self.base, swap.stock_class(self.base), mask.base_forward, False, DENSE in steps, True, False)
