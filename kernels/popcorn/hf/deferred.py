"""Logits that are not built, while a model's own forward scales, caps and reshapes them on their way to the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from popcorn.hf.routes import head_loss


@dataclass(eq=False)
class Deferred:
    """`cap * tanh(gain * head(hidden))`, or with no cap `gain * head(hidden)`. Any other use builds them."""

    head: Any
    route: str
    hidden: Tensor
    classes: int
    gain: float = 1.0
    cap: float | None = None
    cast: torch.dtype | None = None
    # Shared by all that derive from one call of the head.
    built: list["Deferred"] = field(default_factory=list)

    def build(self) -> Tensor:
        if "_tensor" not in vars(self):
            logits = self.head(self.hidden)
            logits = logits if self.gain == 1 else logits * self.gain
            logits = logits if self.cap is None else self.cap * logits.tanh()
            self._tensor: Tensor = logits if self.cast is None else logits.to(self.cast)
            self.built.append(self)
        return self._tensor

    def _derived(self, operation: Callable[[Tensor], Any], known: bool = True, **changes: Any) -> Any:
        """Once built they may have been changed in place."""
        return replace(self, **changes) if known and not self.built else operation(self.build())

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.classes))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def contiguous(self) -> Any:
        return self._derived(Tensor.contiguous)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        (target, *rest) = *args, *kwargs.values()
        known = not rest and (isinstance(target, torch.dtype) or target == self.device)
        cast = target if isinstance(target, torch.dtype) else self.cast
        return self._derived(lambda logits: logits.to(*args, **kwargs), known, cast=cast)

    def reshape(self, *shape: Any) -> Any:
        known = (
            len(shape) > 1
            and shape[-1] in (self.classes, -1)
            and math.prod(shape[:-1]) in (-1, self.shape[:-1].numel())
        )
        hidden = self.hidden.reshape(*shape[:-1], self.hidden.shape[-1]) if known else self.hidden
        return self._derived(lambda logits: logits.reshape(*shape), known, hidden=hidden)

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(part.dim() if torch.is_tensor(part) and part.dtype is torch.bool else 1 for part in parts)
        whole_rows = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        known = whole_rows or (axes < self.hidden.dim() and not any(part is ... or part is None for part in parts))
        return self._derived(lambda logits: logits[index], known, hidden=self.hidden[index] if known else self.hidden)

    def __mul__(self, factor: Any) -> Any:
        if not (isinstance(factor, int | float) and factor > 0):
            return self.build() * factor
        changes = {"gain": self.gain * factor} if self.cap is None else {"cap": self.cap * factor}
        return self._derived(lambda logits: logits * factor, True, **changes)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor) if isinstance(divisor, int | float) else self.build() / divisor

    def tanh(self) -> Any:
        return self._derived(torch.tanh, self.cap is None, cap=1.0)

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        plain = options.get("weight") is options.get("size_average") is options.get("reduce") is None
        reduction = options.get("reduction", "mean")
        if self.built or not plain or reduction == "none" or self.hidden.dim() != 2 or target.is_floating_point():
            return F.cross_entropy(self.build(), target, **options)
        scale = self.gain * (self.cap or 1.0)
        settings = options.get("ignore_index", -100), options.get("label_smoothing", 0.0), reduction, self.cap
        scale = 1.0 if math.isclose(scale, 1) else scale
        return head_loss(self.head, self.route, self.classes, self.hidden, target, *settings, scale)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own: Any = {F.cross_entropy: cls.cross_entropy, torch.tanh: cls.tanh}.get(function)
        if own and type(args[0]) is cls:
            return own(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.build(), name)

    # Last, since it hides the type's name from annotations.
    def float(self) -> Any:
        return self.to(torch.float32)


def _on_built(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.build(), name)(*tree_map_only(Deferred, Deferred.build, args))


for _name in ("add", "radd", "sub", "rsub", "neg", "pow", "matmul", "setitem", "lt", "le", "gt", "ge", "len", "iter"):
    setattr(Deferred, f"__{_name}__", _on_built(f"__{_name}__"))
