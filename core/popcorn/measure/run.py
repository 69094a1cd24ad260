"""Calls an implementation on private copies of a trial's tensors, and holds it to the op's contract."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.declare.spec import OpSpec
from popcorn.measure.trial import Breach, Mismatch, Trial, as_outputs, gaps_in, gradient_name, output_name
from popcorn.torch_private import write_count

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def same_bits(one: Tensor, other: Tensor) -> bool:
    bits = _BITS[one.element_size()]
    return torch.equal(one.view(bits), other.view(bits))


class Guarded:
    """A copy with the original's strides, alignment and gaps, that can tell whether anything wrote to it."""

    def __init__(self, label: str, original: Tensor) -> None:
        self.label = label
        original = original.detach()
        lead = int(original.storage_offset()) % 128 if original.numel() else 0
        steps = zip(original.shape, original.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps) if original.numel() else 0
        self._expected = original.as_strided((lead + span,), (1,), int(original.storage_offset()) - lead)
        self.memory = self._expected.clone()
        self.tensor = self.memory.as_strided(original.shape, original.stride(), lead).detach()
        self._writes = 0

    def arm(self) -> None:
        self._writes = write_count(self.tensor)

    def overwrite(self, other: "Guarded") -> None:
        """Takes new values in place, as an optimiser's step does."""
        self._expected = other._expected
        self.memory.copy_(other._expected)

    def verify(self, phase: str) -> None:
        if write_count(self.tensor) != self._writes or not same_bits(self.memory, self._expected):
            raise Breach(f"the {phase} overwrites {self.label}")


class _Intermediate(torch.autograd.Function):
    """Makes a leaf look like a layer's result, which torch lets a function overwrite without complaint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def aliases(outputs: Sequence[Tensor], inputs: dict[str, Tensor]) -> set[tuple[str, str]]:
    """The pairs of an output and an input or earlier output that share memory."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in inputs.items() if tensor.numel()}
    shared = {(output_name(place, len(outputs)), owners.get(_address(out), "")) for place, out in enumerate(outputs)}
    for place, output in enumerate(outputs):
        if output.numel() and any(output.data_ptr() == earlier.data_ptr() for earlier in outputs[:place]):
            shared.add((output_name(place, len(outputs)), "another output"))
    return {pair for pair in shared if pair[1]}


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.numel() else 0


class Run:
    def __init__(self, spec: OpSpec, function: Callable[..., Any], trial: Trial) -> None:
        self.spec, self.function, self.trial = spec, function, trial
        present = [param.name for param in spec.tensors if trial.arguments[param.name] is not None]
        self.inputs = {name: Guarded(f"its input {name}", trial.arguments[name]) for name in present}
        self.tensors = {name: guarded.tensor for name, guarded in self.inputs.items()}
        for name in trial.trainable:
            self.tensors[name] = _Intermediate.apply(self.tensors[name].requires_grad_())
        self.outputs: tuple[Tensor, ...] = ()
        self.gaps: tuple[int, ...] = ()

    def forward(self) -> None:
        self._ready(list(self.inputs.values()))
        with self.trial.modes():
            result = self.spec.call(self.function, self.trial.arguments | self.tensors)
        outputs, self.gaps = as_outputs(result), gaps_in(result)
        if not all(isinstance(output, Tensor) for output in outputs):
            raise Breach(f"it returns {', '.join(type(output).__name__ for output in outputs)}, not tensors")
        self.outputs = outputs
        for guarded in self.inputs.values():
            guarded.verify("forward")

    def backward(self, upstream: Sequence[Tensor | None], retain: bool = False) -> dict[str, Tensor | None]:
        used = {place: Guarded("the incoming gradient", g) for place, g in enumerate(upstream) if g is not None}
        if not used:
            return {}
        for place in used:
            if not self.outputs[place].requires_grad:
                raise Mismatch(f"{output_name(place, len(self.outputs))} carries no gradient")
        before = [output.detach().clone() for output in self.outputs] if retain else []
        self._ready(list(used.values()))
        gradients = torch.autograd.grad(
            [self.outputs[place] for place in used],
            [self.inputs[name].tensor for name in self.trial.trainable],
            [guarded.tensor for guarded in used.values()],
            retain_graph=retain,
            allow_unused=True,
        )
        for guarded in (*self.inputs.values(), *used.values()):
            guarded.verify("backward")
        if not all(map(same_bits, before, self.outputs)):
            raise Breach("the backward overwrites the output")
        return dict(zip(map(gradient_name, self.trial.trainable), gradients, strict=True))

    def _ready(self, copies: list[Guarded]) -> None:
        self.trial.stage([guarded.memory for guarded in copies])
        for guarded in (*self.inputs.values(), *copies):
            guarded.arm()
