"""Finds what a stack of decoder layers allows, by changing a miniature of it step by step.

What an attention's rotation, masks and layout mean shows only there: tables and masks come from the stack, and any
module in it may mix tokens.
"""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from popcorn.hf import attention, mask, norms, swap
from popcorn.hf.batch import ADDED, UNDERSTOOD, Batch
from popcorn.hf.layers import DENSE, FEATURES, FLAT, LAYOUTS, PACKED, attentions_in, layers_of
from popcorn.hf.probe import alike, observe
from popcorn.hf.rebind import names_in, rebound
from popcorn.hf.rotation import HEAD_NORMS, ROTATION, STYLES
from popcorn.hf.rules import norm, rotary
from popcorn.hf.rules.answers import ask
from popcorn.hf.rules.miniature import TOLERANCE, Miniature, Prepare
from popcorn.hf.tokenwise import rope_settings

_DIFFERS = "a small copy of the model computes otherwise with it"
_NOT_APART = "something in its layers mixes tokens, or knows their place in the batch"


@dataclass
class Survey:
    """`obstacles` has the reason against each of "rope", "norm_rope" and the layouts that does not hold."""

    obstacles: dict[str, str] = field(default_factory=dict)
    styles: dict[type[Any], rotary.Styles | str | None] = field(default_factory=dict)


def is_base(module: Any) -> bool:
    return "config" in vars(module) and bool(layers_of(module)) and builds_masks(module)


def builds_masks(module: Any) -> bool:
    forward = swap.stock_class(module).forward
    masks = any(re.fullmatch("create_(?!bidirectional).*mask.*", name) for name in names_in(forward))
    return masks and {"input_ids", "attention_mask"} <= inspect.signature(forward).parameters.keys()


@functools.cache
def keeps_state(forward: Any) -> bool:
    """Whether it sets attributes, which a stand-in would lose."""
    return any(each.opname == "STORE_ATTR" for each in dis.get_instructions(inspect.unwrap(forward)))


def has_head_norms(module: Any, styles: rotary.Styles | str | None) -> bool:
    return styles == ((ROTATION, "halves"),) and all(module._modules.get(name) for name in HEAD_NORMS)


def survey(base: Any, prepare: Prepare) -> Survey:
    kinds = {swap.stock_class(each) for layer in layers_of(base) for each in attentions_in(layer)}
    found = Survey(styles={kind: rotary.styles_of(kind) for kind in kinds})
    small = Miniature(base, prepare, layers_of(base))
    reason = "it is too large to probe" if small.is_too_large() else _Trials(small, found).run()
    if reason:
        found.obstacles = dict.fromkeys(("rope", "norm_rope", DENSE, PACKED, FLAT, FEATURES), reason)
    elif any(isinstance(each._modules.get("experts"), nn.ModuleList | nn.ModuleDict) for each in base.modules()):
        found.obstacles.setdefault(FLAT, "an expert that only padding chooses would lose its gradient of zeros")
    return found


class _Trials:
    def __init__(self, small: Miniature, found: Survey) -> None:
        self.small, self.base, self.styles, self.obstacles = small, small.copy, found.styles, found.obstacles
        self.attentions = [each for layer in small.kept for each in attentions_in(layer)]

    def run(self) -> str | None:
        ids, real, labels = self.small.batch(7, 6, -5)
        rows = {"input_ids": ids[:2], "use_cache": False}
        packed = rows | {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1], [0, 1, 0, 1, 2, 3, 4]])}
        padded = {"input_ids": ids, "attention_mask": real, "use_cache": False}
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)

        def labelled(given: dict[str, Any]) -> Any:
            return self._truth(lambda: self._hidden(given)[targets != -100])

        def flat(given: dict[str, Any], truth: Any) -> bool:
            def call() -> Tensor:
                batch = Batch(self.base, given, ids, targets, True, True)
                return batch.for_head(self._hidden(batch.given), True)[0]

            return self.small.repeats(call, truth)

        if (dense_truth := self._truth(lambda: self._hidden(rows))) is None:
            return "a small copy of the model does not run on a CPU"
        # A call that goes by documents makes no cache, and some layers share their keys only through one.
        with torch.no_grad():
            cached = observe(lambda: self._hidden(rows | {"use_cache": True}).flatten(), ())
        if cached and not alike(cached, dense_truth[:1], TOLERANCE):
            self.obstacles[DENSE] = "it computes otherwise with a cache"
        counts = (3, 4) if "section" in rope_settings(self.base.config) else ()
        on_axes = [padded | {"position_ids": torch.randint(9, (axes, *ids.shape))} for axes in counts]
        truths = [(given, truth) for given in on_axes if (truth := labelled(given))]
        steps = self._steps_that_hold(lambda: self.small.repeats(lambda: self._hidden(rows), dense_truth))
        features = self._features(real)
        if DENSE not in self.obstacles:
            packed_truth = self._truth(lambda: self._hidden(packed))
            truths.append((padded, labelled(padded)))
            features_truth = features and labelled(padded | features)
        # Watching those runs may have shown an obstacle, too.
        if DENSE in self.obstacles:
            self.obstacles |= dict.fromkeys((PACKED, FLAT, FEATURES), self.obstacles[DENSE])
            return None
        self._apply([step for step in steps if step not in self.obstacles])
        if not self.small.repeats(lambda: self._hidden(packed), packed_truth):
            self.obstacles[PACKED] = _NOT_APART
        # Such a count may matter only thousands of tokens in.
        counting = any("arange" in names_in(kind.forward) for kind in self.styles)
        if counting or not all(flat(*each) for each in truths):
            self.obstacles[FLAT] = _NOT_APART
        if FLAT in self.obstacles or not (features_truth and flat(padded | features, features_truth)):
            self.obstacles[FEATURES] = _NOT_APART
        return None

    def _steps_that_hold(self, repeats: Callable[[], bool]) -> list[str]:
        @functools.cache
        def holds(*steps: str) -> bool:
            self._apply(steps)
            return repeats()

        changes = {
            "rope": any(type(each) is tuple for each in self.styles.values()),
            "norm_rope": any(has_head_norms(each, self.styles[swap.stock_class(each)]) for each in self.attentions),
            DENSE: True,
        }
        wanted = [step for step in changes if changes[step] and step not in self.obstacles]
        # Most models allow them all, which one run shows.
        if not wanted or holds(*wanted):
            return wanted
        kept: list[str] = []
        for step in wanted:
            kept += [step] if holds(*kept, step) else []
        self.obstacles |= dict.fromkeys({*wanted} - {*kept}, _DIFFERS)
        return kept

    def _features(self, real: Tensor) -> dict[str, Any]:
        """Some at the start of each row, which its later tokens see."""
        if not {*ADDED} <= inspect.signature(swap.stock_class(self.base).forward).parameters.keys():
            return {}
        places = real.bool() & (real.cumsum(1) <= torch.tensor([[2], [1], [3]]))
        features = [torch.randn(int(places.sum()), self.base.config.hidden_size) for _ in range(2)]
        return dict(zip(ADDED, (places, features), strict=True))

    def _truth(self, call: Callable[[], Tensor]) -> list[Tensor] | None:
        for module in (self.base, *self.attentions):
            swap.restore(module)
        self._watch()
        try:
            return self.small.observe(call)
        finally:
            for module in self.attentions:
                del module.forward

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

    def _apply(self, steps: Sequence[str]) -> None:
        for module in self.attentions:
            swap.restore(module)
            stock = swap.stock_class(module)
            styles = self.styles[stock] if "rope" in steps and type(self.styles[stock]) is tuple else ()
            fused = "norm_rope" in steps and has_head_norms(module, styles)
            for each in (module._modules[name] for name in HEAD_NORMS if fused):
                if not swap.is_swapped(each) and isinstance(form := ask(norm.form_of, each), norms.NormForm):
                    swap.swap(each, swap.stock_class(each), norms.norm_forward, False, form)
            swap.swap(module, stock, attention.attention_forward, styles, DENSE in steps, False, fused)
        swap.restore(self.base)
        switches = False, DENSE in steps, True, False
        swap.swap(self.base, swap.stock_class(self.base), mask.base_forward, *switches, (*LAYOUTS, FEATURES))
