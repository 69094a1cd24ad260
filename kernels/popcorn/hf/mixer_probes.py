"""Shows that a stand-in computes what transformers' function does, and that a whole mixer keeps documents apart."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from popcorn.hf import mixer_calls as calls
from popcorn.hf.documents import DOCUMENTS, Documents
from popcorn.hf.probe import alike, observe, probing
from popcorn.hf.replica import Replicator, is_linear
from popcorn.hf.swap import Forward

# Both sides work in float32, and sum in different orders.
_TOLERANCE = 2e-4
_LENGTHS = [5, 2]
# Takes a function, and calls it.
_Trial = tuple[Callable[[Any], Any], list[Tensor]]


def _drawn(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, dtype=torch.float32).requires_grad_() for shape in shapes]


def _in_place(function: Any, state: Tensor, call: Callable[[Any, Tensor], Any]) -> tuple[Any, Tensor]:
    """A step has no backward, since it overwrites its state."""
    with torch.no_grad():
        state = state.clone()
        return call(function, state), state


def _convolutions(activation: str | None) -> Iterator[_Trial]:
    x, weight, bias = leaves = _drawn((2, 3, 7), (3, 4), (3,))
    yield lambda function: function(x, weight, bias, activation=activation), leaves


def _convolution_steps(activation: str | None) -> Iterator[_Trial]:
    x, state, weight, bias = _drawn((2, 3, 1), (2, 3, 4), (3, 4), (3,))
    yield functools.partial(_in_place, state=state, call=lambda f, kept: f(x, kept, weight, bias, activation)), []


def _delta_rules(*gate: int, heads: int = 4) -> Iterator[_Trial]:
    """The second row's queries and keys are small enough to show their norm's epsilon."""
    keys, scalars = (2, 5, heads, 6), (2, 5, 4)
    q, k, v, g, beta, state = leaves = _drawn(keys, keys, (*scalars, 3), (*scalars, *gate), scalars, (2, 4, 6, 3))
    sizes = torch.tensor([0.4, 1e-3], dtype=torch.float32).view(2, 1, 1, 1)

    def call(function: Any, initial: Tensor | None, normalize: bool) -> Any:
        settings = {"initial_state": initial, "output_final_state": True, "use_qk_l2norm_in_kernel": normalize}
        return function(q * sizes, k * sizes, v, g=-g.sigmoid(), beta=beta.sigmoid(), **settings)

    yield functools.partial(call, initial=state, normalize=True), leaves
    yield functools.partial(call, initial=None, normalize=False), leaves


def _scans() -> Iterator[_Trial]:
    shapes = (2, 7, 4, 3), (2, 7, 4), (4,), (2, 7, 2, 5), (2, 7, 2, 5), (4,), (4,), (2, 4, 3, 5)
    x, dt, a, b, c, d, bias, state = leaves = _drawn(*shapes)

    def call(function: Any, **settings: Any) -> Any:
        return function(x, dt, -a.sigmoid(), b, c, chunk_size=4, D=d, dt_bias=bias, dt_softplus=True, **settings)

    yield functools.partial(call, initial_states=state, dt_limit=(0.3, 1.5), return_final_states=True), leaves
    yield call, leaves


def _scan_steps() -> Iterator[_Trial]:
    state, x, z, dt, a, b, c = _drawn((2, 4, 3, 5), (2, 4, 3), (2, 4, 3), (2, 4, 1), (4, 1, 1), (2, 2, 5), (2, 2, 5))
    d, bias = (each.expand(4, 3) for each in _drawn((4, 1), (4, 1)))

    def call(function: Any, kept: Tensor) -> Any:
        rates = (-a.sigmoid()).expand(4, 3, 5)
        return function(kept, x, dt.expand(2, 4, 3), rates, b, c, d, z=z, dt_bias=bias, dt_softplus=True)

    yield functools.partial(_in_place, state=state, call=call), []


def _trials(kind: type[calls.StandIn], stock: Any) -> list[_Trial]:
    if issubclass(kind, calls.DeltaRuleSteps):
        gate = (6,) if issubclass(kind, calls.KimiSteps) else ()
        # Only some releases leave the grouping of heads to this function.
        grouped = [trial for trial in _delta_rules(*gate, heads=2) if observe(functools.partial(trial[0], stock), ())]
        return [*_delta_rules(*gate), *grouped]
    if kind in (calls.Convolution, calls.ConvolutionStep):
        make = _convolutions if kind is calls.Convolution else _convolution_steps
        return [*make(None), *make("silu")]
    return [*(_scans() if kind is calls.Scan else _scan_steps())]


def _named_parameters(function: Any) -> list[str]:
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]


def stands_in_for(kind: type[calls.StandIn], stock: Any) -> bool:
    """`stock` is the function in plain torch, without what would hand a call to a library."""
    if kind.op is None:
        return True
    ours, names = kind(stock, by_reference=True), _named_parameters(stock)
    # A parameter that a later release adds would be ignored.
    if names != _named_parameters(ours)[: len(names)]:
        return False
    with probing():
        for call, leaves in _trials(kind, stock):
            found, expected = (observe(functools.partial(call, each), leaves) for each in (ours, stock))
            if not alike(found, expected, _TOLERANCE):
                return False
    return True


def mixing_obstacle(module: Any, ours: Forward, theirs: Forward) -> str | None:
    """None if `ours` gives, on documents in one row, what `theirs` gives on each alone."""
    with probing(), torch.no_grad():
        copy = Replicator(torch.float32)(module)
        widths = [each.in_features for each in copy.modules() if is_linear(each)]
        widths += [each.in_channels for each in copy.modules() if isinstance(each, nn.Conv1d)]

        def alone(x: Tensor) -> Tensor:
            return torch.cat([theirs(copy, each) for each in x.split(_LENGTHS, 1)], 1)

        documents = {DOCUMENTS: Documents(_LENGTHS, torch.device("cpu"))}
        # Which layer reads the input is not known.
        for width in dict.fromkeys(widths):
            x = torch.randn(1, sum(_LENGTHS), width, dtype=torch.float32)
            if expected := observe(functools.partial(alone, x), ()):
                found = observe(functools.partial(ours, copy, x, **documents), ())
                return None if alike(found, expected, _TOLERANCE) else "it also mixes tokens in a way that no op does"
        return "a copy of it could not be run on the CPU"
