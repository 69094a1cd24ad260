"""The launch path that all kernels share: it keeps each compiled kernel and skips Triton's per-call binding.

A kernel's parameters say how Triton specialises on them, and so what goes in the key:
  `*_ptr`             a tensor or None: its dtype and 16-byte alignment
  `tl.constexpr`      its value
  `tl.int64`          nothing: a count that changes from call to call
  `tl.float32`        nothing
  any other integer   whether it is 1, whether 16 divides it, and whether it fits 32 bits
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

# How each Triton release's compiled launcher takes its arguments, after the grid, the stream and the function.
_CONVENTIONS = {
    "3.6": "_cooperative, _pdl, None, None, _metadata, None, None, None, {arguments}",
    "3.7": "_cooperative, _pdl, _metadata, None, None, None, None, None, _annotations, _signature, ({arguments},)",
}
_CONVENTION = _CONVENTIONS.get(".".join(triton.__version__.split(".")[:2]))
# Clear in a small non-negative multiple of 16, which is the usual stride.
_UNUSUAL_BITS = ~0x7FFFFFF0

_TEMPLATE = """\
def launch(_programs, _warps, {parameters}):
    _device = {first}.get_device()
    {addresses}
    _key = (_device, _warps, {key})
    _kept = _lookup(_key)
    if _kept is None or _device != _current_device():
        return _ordinary(_key, _programs, _warps, ({parameters},))
    _run, _function, _cooperative, _pdl, _metadata, _annotations, _signature, _ = _kept
    if _programs:
        _run(_programs, 1, 1, _current_stream(_device), _function, {call})
"""


def _integer_class(value: int) -> tuple[bool, bool, bool]:
    return value == 1, value % 16 == 0, -(2**31) <= value < 2**31


class Kernel:
    """`launch(programs, warps, *arguments)` runs a one-axis grid on the first tensor's device and current stream."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        counts = [name for name, parameter in parameters.items() if parameter.annotation is tl.int64]
        self.jit = triton.jit(function, do_not_specialize=counts)
        self.kept: dict[Any, tuple[Any, ...]] = {}
        self.launch: Callable[..., None] = self._generate({name: p.annotation for name, p in parameters.items()})

    def _generate(self, annotations: dict[str, Any]) -> Any:
        addresses, key, arguments = [], [], []
        for name, annotation in annotations.items():
            arguments.append(f"_{name}" if name.endswith("_ptr") else name)
            if name.endswith("_ptr"):
                addresses.append(f"_{name} = None if {name} is None else {name}.data_ptr()")
                key.append(f"{name} is None or {name}.dtype, _{name} and _{name} & 15")
            elif annotation is tl.constexpr:
                key.append(name)
            elif annotation is not tl.int64 and annotation is not tl.float32:
                key.append(f"{name} & {_UNUSUAL_BITS} and _integer_class({name})")
        source = _TEMPLATE.format(
            parameters=", ".join(annotations),
            first=next(iter(annotations)),
            addresses="; ".join(addresses),
            key=", ".join(key),
            call=(_CONVENTION or "").format(arguments=", ".join(arguments)),
        )
        namespace = {
            "_lookup": self.kept.get,
            "_ordinary": self._ordinary,
            "_integer_class": _integer_class,
            "_current_device": getattr(torch._C, "_cuda_getDevice", None),
            "_current_stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),
        }
        exec(source, namespace)
        return namespace["launch"]

    def _ordinary(self, key: tuple[Any, ...], programs: int, warps: int, arguments: tuple[Any, ...]) -> None:
        """Triton's own launch: for a new key, another device, the interpreter, or a release we do not know."""
        if not programs:
            return
        if key[0] < 0:
            import numpy

            # Masked lanes overflow harmlessly, as they do on a GPU.
            with numpy.errstate(all="ignore"):
                self.jit[(programs,)](*arguments, num_warps=warps)
            return
        with torch.cuda.device(key[0]):
            compiled = self.jit[(programs,)](*arguments, num_warps=warps)
        if handle := lean_handle(compiled):
            self.kept[key] = handle


def lean_handle(compiled: Any) -> tuple[Any, ...] | None:
    launcher = getattr(compiled, "run", None)
    scratch = [getattr(launcher, name, None) for name in ("global_scratch_size", "profile_scratch_size")]
    if _CONVENTION is None or launcher is None or torch.version.hip or scratch != [0, 0]:
        return None
    flags = (launcher.launch_cooperative_grid, launcher.launch_pdl)
    typed = (getattr(launcher, "arg_annotations", None), getattr(launcher, "kernel_signature", None))
    return launcher.launch, compiled.function, *flags, compiled.packed_metadata, *typed, compiled
