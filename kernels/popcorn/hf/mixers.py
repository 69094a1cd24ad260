"""A mixer's own forward, in which its convolution and its recurrence are ops.

A mixer is a module whose forward reaches one of `STAND_INS`, itself or through other functions of its file.
"""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from popcorn.hf import mixer_calls as calls
from popcorn.hf.documents import DOCUMENTS
from popcorn.hf.mixer_packing import packing_of
from popcorn.hf.mixer_probes import mixing_obstacle, stands_in_for
from popcorn.hf.rebind import names_in, rebinding_obstacle, rebound
from popcorn.hf.swap import Forward, stock_class
from popcorn.hf.wrappers import closure_of, home

STAND_INS: dict[str, type[calls.StandIn]] = {
    "causal_conv1d_fn": calls.Convolution,
    "causal_conv1d_update": calls.ConvolutionStep,
    "torch_chunk_gated_delta_rule": calls.DeltaRule,
    "torch_recurrent_gated_delta_rule": calls.DeltaRuleSteps,
    "chunk_kimi_delta_attention": calls.Kimi,
    "recurrent_kimi_delta_attention": calls.KimiSteps,
    "mamba2_chunk_scan": calls.Scan,
    "mamba2_selective_state_update": calls.ScanStep,
    "mamba2_split_conv1d_scan_combined": calls.Unfused,
}
_verdicts: dict[Any, tuple[Any, ...] | str] = {}


def _function_in(value: Any) -> Any:
    """The `kernels` library turns a function into a module."""
    if isinstance(value, torch.nn.Module) and home(type(value).forward).startswith("kernels."):
        return closure_of(type(value).forward).get("func")
    return value


def _globals_read(function: Any) -> dict[str, Any]:
    inner = inspect.unwrap(function)
    if not isinstance(inner, types.FunctionType):
        return {}
    return {name: inner.__globals__[name] for name in sorted(names_in(inner)) if name in inner.__globals__}


def _helpers(function: Any) -> dict[str, Any]:
    """The functions of its own file that it calls, less those that have stand-ins."""
    own = getattr(inspect.unwrap(function), "__globals__", None)
    found = {name: _function_in(value) for name, value in _globals_read(function).items() if name not in STAND_INS}
    plain = {name: each for name, each in found.items() if isinstance(each, types.FunctionType)}
    return {name: each for name, each in plain.items() if getattr(inspect.unwrap(each), "__globals__", 0) is own}


class _Reached(NamedTuple):
    """A function that has a stand-in. `route` has each function on the way to it, and the name that it calls next."""

    route: tuple[tuple[Any, str], ...]
    name: str
    function: Any


def _reached(function: Any, route: tuple[tuple[Any, str], ...] = ()) -> Iterator[_Reached]:
    for name, value in _globals_read(function).items():
        if name in STAND_INS:
            yield _Reached((*route, (function, name)), name, value)
    for name, helper in _helpers(function).items():
        if helper is not function and helper not in dict(route):
            yield from _reached(helper, (*route, (function, name)))


@functools.cache
def _mixes(forward: Any) -> bool:
    return any(_reached(forward))


class _WithoutIdleCopies:
    """`torch`, for code that sets its last tokens apart for speculative decoding, even when there are none."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def tensor_split(tensor: Tensor, at: Any, dim: int = 0) -> tuple[Tensor, ...]:
        if isinstance(at, list) and at == [tensor.shape[dim]]:
            return tensor, tensor.narrow(dim, 0, 0)
        return torch.tensor_split(tensor, at, dim)

    @staticmethod
    def cat(tensors: Any, dim: int = 0) -> Tensor:
        return tensors[0].contiguous() if len(tensors) == 1 else torch.cat(tensors, dim)


def _with(function: Any, replacements: dict[str, Any], callers: tuple[Any, ...] = ()) -> Forward:
    path = (*callers, function)
    helpers = {name: each for name, each in _helpers(function).items() if each not in path and _mixes(each)}
    changes: dict[str, Any] = {name: _with(each, replacements, path) for name, each in helpers.items()}
    if "tensor_split" in names_in(function):
        changes["torch"] = _WithoutIdleCopies()
    return rebound(function, **replacements, **changes)


def _on_ops(stock: Any, shares_heads: bool, by_reference: bool) -> Forward:
    reached = {name: value for _, name, value in _reached(stock.forward)}
    return _with(stock.forward, {name: STAND_INS[name](f, by_reference, shares_heads) for name, f in reached.items()})


def _with_no_heads_to_repeat(module: Any, methods: list[str]) -> Any:
    """A copy for one call. Its `methods` still see the real number of heads."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **{name: getattr(module, name) for name in methods}, num_k_heads=module.num_v_heads)
    return copy


def forward_on_ops(stock: Any, shares_heads: bool, by_reference: bool = False) -> Forward:
    on_ops = _on_ops(stock, shares_heads, by_reference)
    methods = [name for name in names_in(stock.forward) if inspect.isfunction(getattr(stock, name, None))]
    first = list(inspect.signature(stock.forward).parameters)[1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        marks = [kwargs.pop(name, None) for name in (DOCUMENTS, "cu_seq_lens_q", "seq_idx")]
        if (packing := packing_of(args[0] if args else kwargs[first], *marks)) is not None:
            kwargs["seq_idx"] = packing
        if shares_heads and not torch.compiler.is_compiling():
            self = _with_no_heads_to_repeat(self, methods)
        return on_ops(self, *args, **kwargs)

    return forward


def mixer_forward(stock: Any, ops: tuple[str, ...], shares_heads: bool) -> Forward:
    """`ops` are those that it reaches. With `shares_heads`, the forward is kept from copying queries and keys for each
    value head, which the op does not need.
    """
    return forward_on_ops(stock, shares_heads)


def _repeats_heads(module: Any) -> bool:
    grouped = getattr(module, "num_v_heads", 0) > getattr(module, "num_k_heads", 0) > 0
    return grouped and "repeat_interleave" in names_in(stock_class(module).forward)


def _verdict(module: Any, reached: list[_Reached]) -> tuple[Any, ...] | str:
    stock = stock_class(module)
    for route, name, value in reached:
        if obstacle := next(filter(None, (rebinding_obstacle(*call) for call in route)), None):
            return obstacle
        function = inspect.unwrap(_function_in(value))
        if function is None:
            return f"this release of transformers has no {name} of its own"
        if not (inspect.isfunction(function) and stands_in_for(STAND_INS[name], function)):
            return f"its {name} computes something that no op does"
    ops = tuple(sorted({op.name for _, name, _ in reached if (op := STAND_INS[name].op)}))
    theirs = _on_ops(stock, False, True)
    if _repeats_heads(module) and not mixing_obstacle(module, forward_on_ops(stock, True, True), theirs):
        return ops, True
    return mixing_obstacle(module, forward_on_ops(stock, False, True), theirs) or (ops, False)


def mixer_variant(module: Any) -> tuple[Any, ...] | str | None:
    """What `mixer_forward` takes after the class, or why the module is left alone, or None if it is not a mixer."""
    if not _mixes(forward := getattr(stock_class(module), "forward", None)):
        return None
    reached = list(_reached(forward))
    settings = [item for item in vars(module).items() if isinstance(item[1], int | str) and item[0] != "layer_idx"]
    key = stock_class(module), *reached, *settings, *((name, each.shape) for name, each in module.named_parameters())
    if key not in _verdicts:
        _verdicts[key] = _verdict(module, reached)
    return _verdicts[key]
