"""The calls that a patched model is about to make, so that their checks on first use run side by side.

A wrong guess costs a needless check, and a call that was not foreseen waits for one of its own.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from popcorn import KERNELS, ArgumentError
from popcorn.call.first_use import Call, first_use
from popcorn.declare.binding import autocast_on, bind, name_arguments
from popcorn.declare.case import Case, dtype_named
from popcorn.hf import lora
from popcorn.hf.outlook import LEAN, Widths, text_config
from popcorn.hf.report import PatchReport

Arguments = tuple[Any, ...]


def announce(model: Any, report: PatchReport) -> None:
    first_use.forecasts[model] = functools.partial(_calls, report)


def withdraw(model: Any) -> None:
    first_use.forecasts.pop(model, None)


def _calls(report: PatchReport, model: Any, first: Call) -> Iterator[Call]:
    """`first` is the call that waits. The model is read only now, since it may have been moved, cast or adapted."""
    widths = Widths.of(model)
    if widths is None or widths.device != first.device:
        return
    tokens, autocast = KERNELS[first.op].spec.tokens(first.case.dims), autocast_on(first.device)
    projected = dtype_named(autocast) if autocast else widths.dtype
    layers = _layers(model, widths, tokens, projected, report.options.get("attn", {}))
    calls = [each for each in layers if each[0] in report.replaced]
    gate = "geglu" if "geglu" in report.replaced else "swiglu"
    for module in model.modules():
        calls += lora.foreseen(module, lambda width: _blank(projected, tokens, width), gate)
    names = {op for op, _ in calls}
    # These are only the way out of the fused ops that hold them.
    spares = {"rope": "norm_rope", gate: "lora_mlp"}
    # A reentrant checkpoint runs its forward without gradients, and asks for them only in the backward.
    modes = {torch.is_grad_enabled(), torch.is_grad_enabled() or model.training}
    # The backward computes a large gate again, and cannot wait for a check.
    again = [(call, False) for call in calls if call[0] == gate]
    for (op, arguments), grad in [*itertools.product(calls, modes), *again]:
        if spares.get(op) not in names and (case := _case(op, arguments, grad, autocast)):
            yield Call(op, case, first.device, first.criteria._replace(lean=op in LEAN))


def _case(op: str, arguments: Arguments, grad: bool, autocast: str | None) -> Case | None:
    """None if the model does not state the sizes that the op needs."""
    spec = KERNELS[op].spec
    blanks = tuple(_blank(each.dtype, *each.shape) if isinstance(each, Tensor) else each for each in arguments)
    try:
        case = bind(spec, name_arguments(spec, blanks, {}))[0]
    except ArgumentError:
        return None
    learning = tuple(each.name for each in spec.present(case) if grad and each.floating and not each.usually_frozen)
    # The patch casts attention's inputs itself.
    case = case._replace(grad=learning, autocast=autocast if spec.follows_autocast and "attn" not in op else None)
    return None if 0 in case.dims.values() else case


def _layers(
    model: Any, widths: Widths, tokens: int, projected: torch.dtype, attention: dict[str, Any]
) -> Iterator[tuple[str, Arguments]]:
    weights, hidden, width = widths.dtype, widths.hidden, widths.head_dim
    # Adding a branch of another dtype widens the residual stream.
    stream = _blank(weights if projected == weights else torch.float32, tokens, hidden)
    branch, gate = _blank(projected, tokens, hidden), _blank(projected, tokens, widths.intermediate)
    yield "rms_norm", (stream, _blank(weights, hidden))
    yield "add_rms_norm", (branch, stream, _blank(weights, hidden))
    yield from ((name, (gate, gate)) for name in ("swiglu", "geglu"))
    q, k = (_blank(projected, 1, tokens, heads, width) for heads in (widths.q_heads, widths.kv_heads))
    turned, table, norm = (
        (q.transpose(1, 2), k.transpose(1, 2)),
        _blank(weights, 1, tokens, width),
        _blank(weights, width),
    )
    yield "rope", (*turned, table, table)
    yield "norm_rope", (*turned, norm, norm, table, table)
    extras = attention.get("softcap"), _blank(projected, widths.q_heads) if attention.get("sinks") else None
    # A shape that may not come again is given a window, which keeps it from cuDNN.
    yield from (("attn", (q, k, k, True, None, window, *extras)) for window in (None, tokens))
    if model.training:
        for window in {None, getattr(text_config(model), "sliding_window", None)}:
            yield "attn_varlen", (q[0], k[0], k[0], _blank(torch.int32, 2), True, None, window, *extras)
        yield "linear_cross_entropy", (stream, _blank(weights, widths.vocab, hidden), _blank(torch.int64, tokens))


def _blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
