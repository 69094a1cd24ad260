"""Finds the layout and the options with which `experts` computes what a module does, on a small copy of it."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.probe import MAGNITUDES, agree, alike, observe, probing, rows
from popcorn.kernels import experts
from popcorn.kernels.linear._experts import Gate

WEIGHTS = ("gate_up_proj", "down_proj")
BIASES = ("gate_up_proj_bias", "down_proj_bias")
_HIDDEN, _INTERMEDIATE, _TOP_K = 8, 6, 2
# With it, `x * sigmoid(alpha * x)` is the quick GELU, which a module may not hold as a number.
_QUICK_GELU = 1.702
_MACHINERY = frozenset(vars(torch.nn.Module()))
_PLAIN = (int, float, str)


class _Eager:
    """A config that chooses the module's own loop. Setting that on a real one would reach its shared parts."""

    _experts_implementation = "eager"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


class _Sample:
    """Thin random weights for all of a module's experts, and tokens that choose among its first and its last."""

    def __init__(self, module: Any, held: Mapping[str, Any], transposed: bool) -> None:
        self.module, self.transposed, count = module, transposed, held.get("num_experts")
        self.count = count if isinstance(count, int) and count > 0 else len(held["down_proj"])
        shapes = (2 * _INTERMEDIATE, _HIDDEN), (_HIDDEN, _INTERMEDIATE), (2 * _INTERMEDIATE,), (_HIDDEN,)
        self.tensors = {
            name: torch.randn(self.count, *shape, dtype=torch.float64).requires_grad_()
            for name, shape in zip(WEIGHTS + BIASES, shapes, strict=True)
            if name in held
        }
        self.x, self.used = rows(_HIDDEN), torch.tensor([0, self.count - 1])
        self.picks = (torch.arange(len(MAGNITUDES))[:, None] + torch.arange(_TOP_K)) % 2
        self.shares = torch.rand(self.picks.shape).requires_grad_()
        self.leaves = [self.x, self.shares, *self.tensors.values()]

    def theirs(self, picks: Tensor, dtype: torch.dtype = torch.float64) -> Any:
        """A pick of 2 is one past the last expert."""
        small: Any = object.__new__(type(self.module))
        children = {name: copy.deepcopy(child).train() for name, child in self.module.named_children()}
        vars(small).update(vars(self.module), _modules=children, training=True)
        if "config" in vars(small):
            vars(small)["config"] = _Eager(small.config)
        for name, tensor in self.tensors.items():
            vars(small)[name] = (tensor.mT if self.transposed and name in WEIGHTS else tensor).to(dtype)
        choices = torch.tensor([*self.used, self.count])[picks]
        return type(small).forward(small, self.x.to(dtype), choices, self.shares.to(dtype))

    def ours(self, picks: Tensor, gate: Gate) -> Any:
        tensors = [self.tensors[name][self.used] if name in self.tensors else None for name in WEIGHTS + BIASES]
        return experts.reference(self.x, picks, self.shares, *tensors, *gate)

    def likely(self, gates: Iterator[Gate], expected: list[Tensor]) -> Iterator[Gate]:
        """Those that give the expected result. Only the gate and what follows it are computed for each."""
        chosen = {name: tensor.detach()[self.used[self.picks]] for name, tensor in self.tensors.items()}
        projected = (chosen["gate_up_proj"] @ self.x.detach()[:, None, :, None])[..., 0] + chosen.get(BIASES[0], 0)
        for gate in gates:
            results = (chosen["down_proj"] @ gate.apply(projected)[..., None])[..., 0] + chosen.get(BIASES[1], 0)
            if alike([(results * self.shares.detach()[..., None]).sum(1)], expected):
                yield gate

    def confirms(self, gate: Gate) -> bool:
        narrow = observe(lambda: self.theirs(self.picks, torch.bfloat16), ())
        if not narrow or narrow[0].dtype != torch.bfloat16:
            return False
        # A module that takes a choice of no expert must ignore it too.
        stray = self.picks.index_put((torch.tensor(2), torch.tensor(0)), torch.tensor(2))
        picks = stray if observe(lambda: self.theirs(stray), ()) else self.picks
        return agree(lambda: self.ours(picks, gate), lambda: self.theirs(picks), self.leaves)


def _gates(held: Mapping[str, Any]) -> Iterator[Gate]:
    """The plainest first. A slope or a limit may be any number that the module holds."""
    numbers = [value for value in held.values() if type(value) in (float, int) and 0 < value < math.inf]
    fractions = [value for value in numbers if type(value) is float]
    limits = dict.fromkeys(map(float, [*fractions, *numbers]))
    clamps = [(None, False), *itertools.product(limits, (False, True))]
    curves = [("swiglu", 1.0), ("geglu", 1.0), *(("swiglu", alpha) for alpha in [*fractions, _QUICK_GELU])]
    for clamp, (name, alpha), offset, interleaved in itertools.product(clamps, curves, (0.0, 1.0), (False, True)):
        yield Gate(name, interleaved, alpha, offset, *clamp)


def _likeness(module: Any) -> tuple[Any, ...]:
    """Equal for the layers of one model that hold the same settings."""
    own = {name: value for name, value in vars(module).items() if name not in _MACHINERY}
    settings = [(name, value if isinstance(value, _PLAIN) else id(value)) for name, value in own.items()]
    return type(module), *settings, *module._parameters, *map(_likeness, module.children())


def probed_variant(module: Any, held: Mapping[str, Any], seen: dict[Any, Any]) -> tuple[Any, ...] | None:
    """Whether its weights are transposed, then the op's options. `held` has its attributes and its tensors."""
    key = ("experts", len(held["down_proj"]), *(name in held for name in BIASES), _likeness(module))
    if key not in seen:
        with probing():
            seen[key] = next(_variants(module, held), None)
    return seen[key]  # type: ignore[no-any-return]


def _variants(module: Any, held: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    for transposed in (False, True):
        sample = _Sample(module, held, transposed)
        if expected := observe(functools.partial(sample.theirs, sample.picks), ()):
            yield from ((transposed, *gate) for gate in sample.likely(_gates(held), expected) if sample.confirms(gate))
