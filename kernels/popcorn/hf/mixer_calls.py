"""What stands in for each function that transformers' mixers call. Each takes that function's own parameters.

With no admitted kernel they call it, so a library that transformers found is still used. The documents arrive as
`seq_idx`, the one keyword that every mixer hands to these functions.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn.call.op import Op
from popcorn.errors import ArgumentError
from popcorn.hf.mixer_packing import Packing, Recurrence
from popcorn.kernels import causal_conv1d, gated_delta_rule, kda, mamba2_scan
from popcorn.kernels.linear_attention._grouped import for_value_heads

_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_PROBED_FEATURES = 8
_NO_LIMIT = (0.0, float("inf"))


class StandIn:
    """A probe sets `by_reference`, to compare the op's own definition with `stock`.

    With `shares_heads` the mixer has not repeated its queries and keys for each value head, as `stock` expects.
    """

    op: Op | None = None

    def __init__(self, stock: Callable[..., Any], by_reference: bool = False, shares_heads: bool = False) -> None:
        self.stock, self._by_reference, self._shares_heads = stock, by_reference, shares_heads
        self._found_mamba_ssm = "mamba_ssm" in sys.modules

    def _kernel(self, *arguments: Any) -> Any:
        """None if there is none for this call."""
        assert self.op is not None
        return self.op.reference(*arguments) if self._by_reference else self.op.lean(*arguments, otherwise=_nothing)

    def _narrowed(self, state: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        """A probe has no need of a whole state, on which a reference would spend seconds."""
        narrows = self._by_reference and state is None
        return tuple(each[..., :_PROBED_FEATURES] for each in tensors) if narrows else tensors


def _nothing(*arguments: Any) -> None:
    return None


def _kept(state: Tensor | None) -> Tensor | None:
    """A cache overwrites its states in place, and a backward needs them as they were."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _filter(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Autocast would round them, too."""
    if weight.dtype is x.dtype or x.is_meta or not torch.is_autocast_enabled(x.device.type):
        return weight, bias
    return weight.to(x.dtype), None if bias is None else bias.to(x.dtype)


class Convolution(StandIn):
    """Its input is a transposed view of a projection, and its result is transposed back, so nothing is copied."""

    op = causal_conv1d

    def __call__(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        *,
        seq_idx: Packing | None = None,
        **ignored: Any,
    ) -> Tensor:
        def stock(x: Tensor) -> Any:
            return self.stock(x.mT, weight, bias, activation=activation, **dilated).mT

        x, packing, dilated = hidden_states.mT, seq_idx, {} if dilation == 1 else {"dilation": dilation}
        if packing is not None:
            if x.shape[1] > max(packing.length, weight.shape[1]):
                raise ArgumentError("packed documents cannot continue from a cache's state: pass use_cache=False")
            # A cache puts zeros before a row that is shorter than the filter. The mixer drops what they give.
            x = packing.joined(x if x.shape[1] == packing.length else x[:, -packing.length :])
        y, edges = None, None if packing is None else packing.edges
        if activation in _ACTIVATIONS and not dilated:
            y = self._kernel(x, *_filter(x, weight, bias), _ACTIVATIONS[activation], None, False, edges)
        if y is None:
            y = stock(x) if packing is None else packing.spaced(stock, x, (weight.shape[1] - 1) * dilation)
        return (y if packing is None else packing.in_rows(y)).mT


class ConvolutionStep(StandIn):
    op = causal_conv1d

    def __call__(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Any:
        x, found = hidden_states.mT, None
        if activation in _ACTIVATIONS and conv_state.shape[2] == weight.shape[1]:
            found = self._kernel(x, *_filter(x, weight, bias), _ACTIVATIONS[activation], _kept(conv_state), True, None)
        if found is None:
            return self.stock(hidden_states, conv_state, weight, bias, activation)
        conv_state.copy_(found[1])
        return found[0].mT


def _recur(
    kernel: Callable[..., Any],
    stock: Recurrence,
    tokens: tuple[Tensor, ...],
    with_states: bool,
    packing: Packing | None,
) -> tuple[Tensor, Any]:
    """`kernel` takes `cu_seqlens`, then the `tokens`."""
    if packing is None:
        found = kernel(None, *tokens)
        return stock(with_states, *tokens) if found is None else found if with_states else (found, None)
    tokens = tuple(packing.joined(each) for each in tokens)
    if (found := kernel(packing.edges, *tokens)) is None:
        output, states = packing.in_rectangles(stock, with_states, tokens)
    else:
        output, states = found if with_states else (found, None)
    return packing.in_rows(output), packing.last_of_rows(states) if with_states else None


class DeltaRuleSteps(StandIn):
    op = gated_delta_rule

    def _rule(self, *arguments: Any) -> Any:
        return self._kernel(*arguments)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        *,
        seq_idx: Packing | None = None,
        **ignored: Any,
    ) -> tuple[Tensor, Any]:
        def kernel(edges: Tensor | None, *tokens: Tensor) -> Any:
            return self._rule(*tokens, None, _kept(initial_state), output_final_state, edges, use_qk_l2norm_in_kernel)

        def stock(with_states: bool, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
            if self._shares_heads and q.shape[2] < v.shape[2]:
                q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], 2) for each in (q, k))
            states = {"initial_state": initial_state, "output_final_state": with_states}
            return self.stock(q, k, v, g=g, beta=beta, **states, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel)

        query, key = self._narrowed(initial_state, query, key)
        g = self._narrowed(initial_state, g)[0] if g.dim() == key.dim() else g
        return _recur(kernel, stock, (query, key, value, g, beta), output_final_state, seq_idx)


class DeltaRule(DeltaRuleSteps):
    def __call__(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **others: Any,
    ) -> tuple[Tensor, Any]:
        settings = initial_state, output_final_state, use_qk_l2norm_in_kernel
        return super().__call__(query, key, value, g, beta, *settings, **others)


class KimiSteps(DeltaRuleSteps):
    """A decay for each key feature."""

    op = kda

    def _rule(self, *arguments: Any) -> Any:
        q, k, v, *others, normalize = arguments
        q, k = (for_value_heads(each, v.shape[2], normalize).to(each.dtype) for each in (q, k))
        return self._kernel(q, k, v, *others)


class Kimi(KimiSteps, DeltaRule):
    pass


def _step_sizes(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return F.softplus(dt) if softplus else dt


def _floats(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


class Scan(StandIn):
    """With no kernel, the op's reference is faster than transformers' own torch code, and far smaller."""

    op = mamba2_scan

    def __call__(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = _NO_LIMIT,
        return_final_states: bool = False,
        *,
        seq_idx: Packing | None = None,
        **ignored: Any,
    ) -> Any:
        def kernel(edges: Tensor | None, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Any:
            return self._kernel(x, dt, A, B, C, _floats(D), _kept(initial_states), return_final_states, edges)

        def stock(with_states: bool, x: Tensor, dt: Tensor, B: Tensor, C: Tensor) -> Any:
            if self._found_mamba_ssm and x.is_cuda:
                states = {"initial_states": initial_states, "return_final_states": with_states}
                found = self.stock(x, dt, A, B, C, chunk_size=chunk_size, D=D, **states)
            else:
                found = mamba2_scan.reference(x, dt, A, B, C, D, _kept(initial_states), with_states)
            return found if with_states else (found, None)

        dt = _step_sizes(dt, dt_bias, dt_softplus)
        if not dt_softplus or tuple(dt_limit) != _NO_LIMIT:
            dt = dt.clamp(*dt_limit)
        B, C = self._narrowed(initial_states, B, C)
        y, states = _recur(kernel, stock, (hidden_states, dt, B, C), return_final_states, seq_idx)
        return (y, states) if return_final_states else y


def _same_within_heads(tensor: Tensor | None, axes: int) -> bool:
    return tensor is None or all(tensor.stride(-axis) == 0 or tensor.shape[-axis] == 1 for axis in range(1, axes + 1))


class ScanStep(StandIn):
    """transformers expands what belongs to a head over that head's state."""

    op = mamba2_scan

    def __call__(
        self,
        state: Tensor,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        z: Tensor | None = None,
        **ignored: Any,
    ) -> Any:
        found = None
        if _same_within_heads(A, 2) and all(_same_within_heads(each, 1) for each in (dt, D, dt_bias)):
            steps = _step_sizes(dt[:, None, :, 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus)
            x, skip = hidden_states[:, None], None if D is None else D[:, 0].float()
            found = self._kernel(x, steps, A[:, 0, 0], B[:, None], C[:, None], skip, _kept(state), True, None)
        if found is None:
            return self.stock(state, hidden_states, dt, A, B, C, D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus)
        state.copy_(found[1])
        return found[0][:, 0] if z is None else found[0][:, 0] * F.silu(z)


class Unfused(StandIn):
    """A whole mixer in one call, which would reach no op. None makes the mixer take its steps one by one."""

    def __call__(self, *arguments: Any, **options: Any) -> None:
        return None
