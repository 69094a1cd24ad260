"""A replica of a whole model that runs in milliseconds: few layers, a small vocabulary and short windows."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from popcorn.hf.probe import alike, observe
from popcorn.hf.replica import Replicator, is_linear, settings_of, unwrapped
from popcorn.hf.swap import stock_class

VOCABULARY, WINDOW = 61, 4
# Through several layers, in float32.
TOLERANCE = 5e-4
# How many results a layer may return, or 0 for a bare tensor.
LAYER_RESULTS = (0, 2, 3)
_FEWEST_SHRUNK_TOKENS = 4096
_MOST_ELEMENTS, _MOST_LAYERS = 2**26, 12
# Sharper attention shows a soft cap.
_SHARPER = 4
# Takes a module and its copy, and gives the copy what the module's own rule will give it.
Prepare = Callable[[Any, Any], None]


class Skipped(nn.Module):
    """A layer that changes nothing. It answers as the layer before did, or else with its input, in `shape`."""

    def __init__(self, real: Any, last: list[Any], shape: int) -> None:
        super().__init__()
        vars(self).update(settings_of(real))
        self._last, self._shape = last, shape

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        if self._last:
            return self._last[0]
        return (hidden, *[None] * (self._shape - 1)) if self._shape else hidden


class _Experts(nn.Module):
    """Each token's result depends on that token and its routing alone, as real experts' does."""

    def forward(self, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        chosen, weights = sorted((*routing, *named.values()), key=torch.is_floating_point)
        return hidden_states.sin() * (weights * chosen.cos()).sum(-1).view(*hidden_states.shape[:-1], 1)


def _setting(name: str, value: Any) -> Any:
    if type(value) is float and re.search("drop|jitter|^p$", name):
        return 0.0
    if type(value) is int and value > WINDOW and re.search("window(_size)?$|attention_chunk_size", name):
        return WINDOW
    if name == "padding_idx" and type(value) is int:
        return min(value, 1)
    if name == "_attn_implementation_internal" and value not in ("sdpa", None):
        return "eager"
    if name == "scaling" and type(value) is float:
        return value * _SHARPER
    return False if re.match("_?output_(router|hidden|attentions)", name) else value


def _is_experts(module: Any) -> bool:
    parameters = list(inspect.signature(stock_class(module).forward).parameters)
    return hasattr(module, "num_experts") and len(parameters) == 4 and "weight" in parameters[3]


class Miniature:
    """`copy` keeps one of each kind of `layers`, and passes over the members of any other long list of modules.

    With no `layers` it keeps none, and `shape` is the one of `LAYER_RESULTS` that a layer is taken to have.
    """

    def __init__(self, model: Any, prepare: Prepare, layers: Any = None, shape: int = 0) -> None:
        config = model.config.get_text_config(decoder=True)
        vocabulary = getattr(config, "vocab_size", None) or VOCABULARY
        self.vocabulary = min(vocabulary, VOCABULARY)
        self._last: list[Any] = []
        self._instead: dict[Any, nn.Module] = {}
        kept = _one_of_each([*map(unwrapped, layers or ())], config)
        self._too_deep = len(kept) > _MOST_LAYERS
        kept = kept[: 1 if self._too_deep else None]
        lists = [layers] if layers else [each for each in model.modules() if isinstance(each, nn.ModuleList)]
        for member in (unwrapped(member) for each in lists for member in each if member is not None):
            if member not in kept and not is_linear(member) and list(member.children()):
                self._instead[member] = Skipped(member, self._last, shape)
        sizes = {vocabulary: VOCABULARY} if vocabulary > _FEWEST_SHRUNK_TOKENS else {}
        self.copy_of = Replicator(torch.float32, sizes, _setting, self._other)
        self.copy = self.copy_of(model)
        self.kept = [self.copy_of(layer) for layer in kept]
        # The gradients of the embeddings and of the vectors have passed through everything, and are small.
        for module in self.copy.modules():
            for weight in module.parameters(False):
                weight.requires_grad &= weight.dim() == 1 or (
                    isinstance(module, nn.Embedding) and len(weight) <= vocabulary
                )
        self._leaves = [each for each in self.copy.parameters() if each.requires_grad]
        for real, copy in self.copy_of.pairs():
            prepare(real, copy)
        self._remember_layers()

    def _other(self, module: Any) -> nn.Module | None:
        return _Experts() if _is_experts(module) else self._instead.get(module)

    def is_too_large(self) -> bool:
        inner = (each for each in self.copy.modules() if not isinstance(each, nn.Linear | nn.Embedding))
        return self._too_deep or sum(p.numel() for each in inner for p in each.parameters(False)) > _MOST_ELEMENTS

    def _remember_layers(self) -> None:
        """So that a skipped layer can answer as they do. A hook would count as someone else's code."""
        last = self._last
        for layer in self.kept:
            stock = type(layer)

            def call(self: Any, *args: Any, stock: Any = stock, **kwargs: Any) -> Any:
                last[:] = [stock.__call__(self, *args, **kwargs)]
                return last[0]

            layer.__class__ = type(stock.__name__, (stock,), {"__call__": call, "__module__": stock.__module__})

    def batch(self, *lengths: int) -> tuple[Tensor, Tensor, Tensor]:
        """Ids, a mask and labels. A negative length is padded on the left."""
        width, sizes = max(map(abs, lengths)), torch.tensor(lengths)[:, None]
        place = torch.arange(width) - (width + sizes) * (sizes < 0)
        real, ids = (place >= 0) & (place < sizes.abs()), torch.randint(3, self.vocabulary, place.shape)
        return ids, real.long(), ids.where(real & (place > 0), -100)

    def observe(self, call: Any) -> list[Tensor] | None:
        """Its results, each as a whole, and its gradients as one."""
        if (seen := observe(call, self._leaves)) is None:
            return None
        count = len(seen) - len(self._leaves)
        return [each.flatten() for each in seen[:count]] + [torch.cat([each.flatten() for each in seen[count:]])]

    def repeats(self, call: Any, truth: list[Tensor] | None) -> bool:
        return truth is not None and alike(self.observe(call), truth, TOLERANCE)


def _switches(module: Any) -> list[tuple[str, Any]]:
    settings = {name: value for name, value in settings_of(module).items() if not re.search("idx|layer_(id|num)", name)}
    return [("", type(module).__name__), *((name, bool(v) if type(v) is float else v) for name, v in settings.items())]


def _one_of_each(layers: list[Any], config: Any) -> list[Any]:
    """The first two as well, for those that go by whether their number is even."""
    tables = [value for value in vars(config).values() if isinstance(value, list) and len(value) == len(layers)]
    first: dict[Any, Any] = {}
    for at, layer in enumerate(layers):
        # A number that grows with depth, such as a scale, makes no other kind of layer.
        settings = [_switches(each) for each in layer.modules()]
        listed = [bool(table[at]) if type(table[at]) is float else table[at] for table in tables]
        first.setdefault(repr((settings, listed)), layer)
    return [layer for at, layer in enumerate(layers) if at < 2 or layer in first.values()]
