"""The forwards of a linear layer in float8, and of an attention and an MLP that are made of such layers."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from popcorn import PopcornError
from popcorn.call.op import Op
from popcorn.hf.stand_in import QKV, may_stand_in, stand_in, together
from popcorn.hf.swap import Forward, Maker, all_modules_have_hooks, is_plain, own_recipe, recipe
from popcorn.kernels import _float8_weights, float8_linear, float8_mlp, float8_qkv
from popcorn.kernels._precision import common_dtype

_PLAIN_TENSORS = (nn.Parameter, Tensor)
_LEAST_CAPABILITY = (8, 9)


@functools.cache
def require_float8(device: torch.device) -> None:
    """Any other device runs the reference, which emulates it."""
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY):
        raise PopcornError(
            "float8=True needs an NVIDIA GPU of compute capability 8.9 or later, such as an L40S or an H100, "
            f"but {device} is {torch.cuda.get_device_name(device)}: patch without it"
        )


class _Suspension(threading.local):
    active = False


_suspension = _Suspension()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a captured decoding step, which is replayed in either mode, and would quantise each weight every time."""
    before, _suspension.active = _suspension.active, True
    try:
        yield
    finally:
        _suspension.active = before


def is_learning(module: nn.Module) -> bool:
    """Evaluation and generation stay in the weights' own precision. A reentrant checkpoint trains with no gradient."""
    return torch.is_grad_enabled() or (module.training and (torch.compiler.is_compiling() or not _suspension.active))


def is_sharded(linear: nn.Module) -> bool:
    """Both FSDPs mark the modules whose weights they gather."""
    return "_is_fsdp_managed_module" in vars(linear)


def is_float8(linear: Any) -> bool:
    return own_recipe(linear)[:1] == (linear_forward,)


def _run(op: Op, x: Tensor, linears: Sequence[Any], *rest: Any) -> Any:
    weights = [linear.weight for linear in linears]
    if (dtype := common_dtype(x, *weights)) is not torch.bfloat16:
        raise PopcornError(
            f"float8=True needs bfloat16 weights or bfloat16 autocast, but this layer would compute in {dtype}"
        )
    if not torch.compiler.is_compiling():
        require_float8(x.device)
        for linear, weight in zip(linears, weights, strict=True):
            # A whole copy on every rank would undo the sharding.
            if type(weight) is nn.Parameter and not is_sharded(linear):
                _float8_weights.keep(weight)
    return op.lean(x, *weights, *rest, otherwise=op.reference)


def linear_forward(stock: Any) -> Forward:
    def forward(self: Any, input: Tensor) -> Any:
        if is_learning(self) and type(self.weight) in _PLAIN_TENSORS:
            return _run(float8_linear, input, [self], self.bias)
        return F.linear(input, self.weight, self.bias)

    return forward


def _fusable(module: Any, names: Sequence[str]) -> list[Any]:
    """These layers, if their work may be done in float8 without calling them."""
    linears = [module._modules.get(name) for name in names]
    ready = (is_float8(each) and is_plain(each) and is_learning(each) for each in linears)
    if torch.compiler.is_compiling() or all_modules_have_hooks() or not all(ready):
        return []
    return linears if all(type(each.weight) in _PLAIN_TENSORS for each in linears) else []


def _in_place_of(forward: Forward, fused: Sequence[str], *inner: Any) -> Forward:
    """Others ask a module's recipe what it can do, which this does not change."""
    vars(forward)["other_methods"] = {"_popcorn_recipe": inner, "_popcorn_fused": fused}
    return forward


def around_attention(stock: Any, maker: Maker, *variant: Any) -> Forward:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    inner = maker(stock, *variant)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (linears := _fusable(self, QKV)) and may_stand_in(self, ALL_ATTENTION_FUNCTIONS):

            def project(x: Tensor) -> list[Tensor]:
                pairs = zip(_run(float8_qkv, x, linears), linears, strict=True)
                return [y if each.bias is None else y + each.bias.to(y.dtype) for y, each in pairs]

            self = stand_in(self, together(QKV, project))
        return inner(self, *args, **kwargs)

    return _in_place_of(forward, QKV, maker, *variant)


def around_mlp(stock: Any, names: tuple[str, ...], maker: Maker, gate: str, *variant: Any) -> Forward:
    inner = maker(stock, gate, *variant)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        if (linears := _fusable(self, names)) and all(each.bias is None for each in linears):
            return _run(float8_mlp, x, linears, gate)
        return inner(self, x)

    return _in_place_of(forward, names, maker, gate, *variant)


def foreseen(module: Any, stream: Tensor, dtype: torch.dtype) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The ops that it and its own layers would call, with their arguments. `dtype` is that of a product."""
    fused = _fusable(module, getattr(type(module), "_popcorn_fused", ()))
    if fused and recipe(module)[1] in ("swiglu", "geglu"):
        yield float8_mlp.name, (stream, *(each.weight for each in fused), recipe(module)[1])
    elif fused:
        yield float8_qkv.name, (stream, *(each.weight for each in fused))
    for linear in module.children():
        if is_float8(linear) and linear not in fused:
            x = stream.new_empty(len(stream), linear.in_features, dtype=dtype)
            yield float8_linear.name, (x, linear.weight, linear.bias)
