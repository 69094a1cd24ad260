"""Each op's forward and backward as two functions, for compiled code. They drive the eager launchers."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import glu, linear_loss, logprobs, loss, mlp, norm, rotary, softmax
from popcorn.backends.popcorn.lora import mlp as lora_mlp
from popcorn.backends.popcorn.routed import split as experts
from popcorn.declare.spec import Arguments
from popcorn.declare.split import Backward, Names, Split
from popcorn.kernels._adapting import product_dtype
from popcorn.kernels._precision import common_dtype

Results = tuple[Sequence[Tensor], Sequence[Tensor]]


def _no_residuals(given: Arguments, needed: Names) -> list[Tensor]:
    return []


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _rows(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _through(function: Any, names: Names, step: Backward, saved: Sequence[Any], **state: Any) -> dict[str, Any]:
    """Runs an autograd function's own backward, whose first inputs are `names`."""
    ctx = SimpleNamespace(saved_tensors=tuple(saved), needs_input_grad=tuple(n in step.needed for n in names), **state)
    gradients = function.backward(ctx, *step.upstream)
    return dict(zip(names, gradients if isinstance(gradients, tuple) else (gradients,), strict=False))


def _norm(mode_of: Callable[[Arguments], int]) -> Split:
    names = ("x", "g", "weight", "bias")

    def forward(given: Arguments, needed: Names) -> Results:
        x, weight, bias = given["x"], given["weight"], given["bias"]
        y, _, stats = norm._forward(x, given.get("g"), weight, bias, given["eps"], 0.0, mode_of(given), True)
        return [y], [stats]

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        return [_floats(given["x"], _rows(given["x"]) * (2 if mode_of(given) == norm.CENTRED else 1))]

    def backward(step: Backward) -> dict[str, Any]:
        x, gate, weight, bias = map(step.arguments.get, names)
        return _through(norm._Norm, names, step, (x, weight, bias, *step.residuals, gate), mode=mode_of(step.arguments))

    return Split(forward, residuals, lambda needed: names, backward)


def _add_norm() -> Split:
    def forward(given: Arguments, needed: Names) -> Results:
        x, residual, weight, offset = given["x"], given["residual"], given["weight"], float(given["offset"])
        y, total, stats = norm._forward(x, residual, weight, None, given["eps"], offset, norm.ADDED, True)
        return [y, total], [stats]

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        return [_floats(given["x"], _rows(given["x"]))]

    def backward(step: Backward) -> dict[str, Any]:
        saved = (step.outputs[1], step.arguments["weight"], None, *step.residuals)
        return _through(norm._AddNorm, ("x", "residual", "weight"), step, saved, offset=float(step.arguments["offset"]))

    return Split(forward, residuals, lambda needed: (1, "weight"), backward, twins=("x", "residual"))


def _gate(gelu: bool) -> Split:
    def forward(given: Arguments, needed: Names) -> Results:
        return [glu._forward(given["a"], given["b"], gelu)], []

    def backward(step: Backward) -> dict[str, Any]:
        return _through(glu._Gate, ("a", "b"), step, (step.arguments["a"], step.arguments["b"]), gelu=gelu)

    return Split(forward, _no_residuals, lambda needed: ("a", "b"), backward)


def _softmax() -> Split:
    def forward(given: Arguments, needed: Names) -> Results:
        return [softmax._forward(given["x"])], []

    def backward(step: Backward) -> dict[str, Any]:
        return _through(softmax._Softmax, ("x",), step, (step.outputs[0],))

    return Split(forward, _no_residuals, lambda needed: (0,), backward)


def _tables_and(*rotated: str) -> Callable[[Names], Names]:
    """Only a learned table's gradient reads what was rotated."""
    return lambda needed: ("cos", "sin", *(rotated if "cos" in needed or "sin" in needed else ()))


def _rope() -> Split:
    keeps = _tables_and("q", "k")

    def forward(given: Arguments, needed: Names) -> Results:
        return rotary._rope(given["q"], given["k"], given["cos"], given["sin"], False), []

    def backward(step: Backward) -> dict[str, Any]:
        return _through(rotary._Rope, ("q", "k", "cos", "sin"), step, [step.arguments[n] for n in keeps(step.needed)])

    return Split(forward, _no_residuals, keeps, backward)


def _rotary() -> Split:
    def forward(given: Arguments, needed: Names) -> Results:
        return [rotary._rotary(given["x"], given["cos"], given["sin"], bool(given["interleaved"]), False)], []

    def backward(step: Backward) -> dict[str, Any]:
        given = step.arguments
        saved = (given["cos"], given["sin"], given["x"])
        return _through(rotary._Rotary, ("x", "cos", "sin"), step, saved, interleaved=bool(given["interleaved"]))

    return Split(forward, _no_residuals, _tables_and("x"), backward)


def _loss(labels: str, setting_of: Callable[[Arguments], loss._Setting]) -> Split:
    def targets(given: Arguments) -> tuple[Tensor, Tensor | None]:
        return given[labels].contiguous(), None if given.get("mask") is None else given["mask"].contiguous()

    def forward(given: Arguments, needed: Names) -> Results:
        result, stats, share = loss._forward(given["logits"], *targets(given), setting_of(given), True)
        return [result], [stats] if share is None else [stats, share]

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        logits = given["logits"]
        return [_floats(logits, 2 * _rows(logits)), *([_floats(logits)] if given.get("reduction") == "mean" else [])]

    def backward(step: Backward) -> dict[str, Any]:
        saved = (step.arguments["logits"], *targets(step.arguments), *step.residuals, None)[:5]
        return _through(loss._Loss, ("logits",), step, saved, setting=setting_of(step.arguments))

    return Split(forward, residuals, lambda needed: ("logits", labels, "mask"), backward)


def _scoring(given: Arguments) -> loss.Scoring:
    return loss.Scoring.of(given["label_smoothing"], given["softcap"])


def _for_labels(given: Arguments) -> loss._Setting:
    return loss._Setting(given["ignore_index"], None, given["reduction"], _scoring(given))


def _for_responses(given: Arguments) -> loss._Setting:
    scoring = loss.Scoring(0.0, 1.0 / given["temperature"], 1.0, False)
    return loss._Setting(0, given["input_ids"].shape[1], "none", scoring)


def _linear_loss() -> Split:
    """The residuals are the gradients, each followed by the factor that it still lacks."""
    names = ("x", "weight", "bias")

    def held_dtype(given: Arguments, name: str) -> torch.dtype:
        return torch.float32 if name == "bias" else product_dtype(given["x"], given["weight"])

    def forward(given: Arguments, needed: Names) -> Results:
        setting = linear_loss._Setting(
            given["ignore_index"], given["reduction"] == "mean", _scoring(given), held_dtype(given, "x")
        )
        wanted = tuple(name in needed for name in names)
        sweep = linear_loss._Pass(given["x"], given["weight"], given["labels"], given["bias"], setting, wanted)
        total, gradients = sweep.loss_and_gradients()
        residuals = []
        for name, gradient in zip(names, gradients, strict=True):
            if gradient is not None:
                value, factor = gradient
                # A long bfloat16 batch is summed in float16, but a residual's dtype may not depend on the length.
                if value.dtype != held_dtype(given, name):
                    value, factor = linear_loss._rescaled(value, held_dtype(given, name), factor), None
                residuals += [value.view(given[name].shape), total.new_ones(()) if factor is None else factor.clone()]
        return [total], residuals

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        values = [given[name].new_empty(given[name].shape, dtype=held_dtype(given, name)) for name in needed]
        return [tensor for value in values for tensor in (value, _floats(value))]

    def backward(step: Backward) -> dict[str, Any]:
        pairs = zip(step.needed, step.residuals[::2], step.residuals[1::2], strict=True)
        return {name: value.float() * (step.upstream[0] * factor) for name, value, factor in pairs}

    return Split(forward, residuals, lambda needed: (), backward, traceable=True)


def _logprobs() -> Split:
    """The second residual is empty. It holds the product's dtype, since the backward runs outside autocast."""
    inputs, names = ("x", "weight", "labels", "bias"), ("x", "weight", "bias")
    options = ("ignore_index", "temperature", "softcap", "logit_scale", "return_stats")

    def marker(given: Arguments) -> Tensor:
        x: Tensor = given["x"]
        return x.new_empty(0, dtype=product_dtype(x, given["weight"]))

    def setting(given: Arguments, marked: Tensor) -> logprobs.Setting:
        return logprobs.Setting.of(marked.dtype, *(given[name] for name in options))

    def forward(given: Arguments, needed: Names) -> Results:
        marked = marker(given)
        results, state = logprobs.forward(
            given["x"], given["weight"], given["labels"], given["bias"], setting(given, marked)
        )
        return results, [state, marked]

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        return [_floats(given["x"], _rows(given["x"]), logprobs.STATE_SIZE), marker(given)]

    def backward(step: Backward) -> dict[str, Any]:
        given, (state, marked) = step.arguments, step.residuals
        saved, needed = (*map(given.get, inputs), state), [name in step.needed for name in names]
        return dict(zip(names, logprobs.backward(saved, step.upstream, setting(given, marked), needed), strict=True))

    return Split(forward, residuals, lambda needed: inputs, backward)


def _mlp() -> Split:
    names = ("x", "gate_weight", "up_weight", "down_weight", "router_logits")

    def forward(given: Arguments, needed: Names) -> Results:
        y, *projections = mlp._forward([given.get(name) for name in names], given.get("top_k", 1))
        return [y], projections

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        x, dtype = given["x"], common_dtype(*(given[name] for name in names[:4]))
        shape = (_rows(x) * given.get("top_k", 1), given["down_weight"].shape[1])
        return [x.new_empty(shape, dtype=dtype) for _ in range(2)]

    def backward(step: Backward) -> dict[str, Any]:
        saved = (*map(step.arguments.get, names), *step.residuals)
        return _through(mlp._Mlp, names, step, saved, top_k=step.arguments.get("top_k", 1))

    return Split(forward, residuals, lambda needed: names, backward)


def _lora_mlp() -> Split:
    names = ("x", *(f"{layer}_{part}" for layer in ("gate", "up", "down") for part in ("weight", "a", "b")))

    def forward(given: Arguments, needed: Names) -> Results:
        x, *parameters = (given[name] for name in names)
        y, state = lora_mlp.forward(x, parameters, given["scale"], given["gate"] == "geglu")
        return [y], [state.low, state.gate, state.up]

    def residuals(given: Arguments, needed: Names) -> list[Tensor]:
        x, dtype = given["x"], common_dtype(given["x"], *(given[name] for name in names[1::3]))
        widths = (given["gate_a"].shape[0] + given["up_a"].shape[0], *[given["up_weight"].shape[0]] * 2)
        return [x.new_empty((_rows(x), width), dtype=dtype) for width in widths]

    def backward(step: Backward) -> dict[str, Any]:
        given = step.arguments
        x, *parameters = (given[name] for name in names)
        state = lora_mlp.State.resumed(x, parameters, given["scale"], *step.residuals)
        wanted = [given[name].dtype if name in step.needed else None for name in names[1:]]
        found = state.gradients(step.upstream[0], given["gate"] == "geglu", "x" in step.needed, wanted)
        return dict(zip(names, found, strict=True))

    return Split(forward, residuals, lambda needed: names, backward)


SPLITS = {
    "rms_norm": _norm(lambda given: norm.RMS),
    "layer_norm": _norm(lambda given: norm.CENTRED),
    "rms_norm_gated": _norm(lambda given: norm.GATED[given["activation"]]),
    "add_rms_norm": _add_norm(),
    "swiglu": _gate(gelu=False),
    "geglu": _gate(gelu=True),
    "softmax": _softmax(),
    "rope": _rope(),
    "rotary_embedding": _rotary(),
    "cross_entropy": _loss("labels", _for_labels),
    "selective_log_softmax": _loss("input_ids", _for_responses),
    "linear_cross_entropy": _linear_loss(),
    "linear_logprobs": _logprobs(),
    "swiglu_mlp": _mlp(),
    "momoe": _mlp(),
    "experts": experts.SPLIT,
    "lora_mlp": _lora_mlp(),
}
