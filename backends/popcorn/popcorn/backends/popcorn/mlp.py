"""The SwiGLU MLP, dense or routed to experts. It keeps the two projections, and rebuilds their gate in the backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from popcorn.backends.popcorn import configs, glu
from popcorn.backends.popcorn.grouped import Groups
from popcorn.kernels._adapting import needs_grad, refuse_second_order
from popcorn.kernels._precision import common_dtype

_CUBLAS_WIDENS = torch.__version__ >= "2.8" and not torch.version.hip


class _Dense:
    """Every token meets the one MLP."""

    shares = None

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights = [weight.T for weight in weights]

    def spread(self, tokens: Tensor) -> Tensor:
        return tokens

    def gather(self, rows: Tensor) -> Tensor:
        return rows

    def times(self, rows: Tensor, weight: Tensor) -> Tensor:
        return rows @ weight

    def outer(self, rows: Tensor, upstream: Tensor, dtype: torch.dtype) -> Tensor:
        """Where a wider weight would hold the sum, it must not pass through float16, in which it may overflow."""
        if rows.dtype != torch.float16 or dtype == torch.float16:
            return upstream.T @ rows
        if rows.is_cuda and _CUBLAS_WIDENS and not torch.backends.cuda.matmul.allow_fp16_accumulation:
            return torch.mm(upstream.T, rows, out_dtype=torch.float32)
        return upstream.T.float() @ rows.float()


class _Routed(Groups):
    """Each token has a row for each of its experts, and the rows are sorted by expert."""

    def __init__(self, weights: Sequence[Tensor], logits: Tensor, top_k: int) -> None:
        self.weights, self.logits, self.top_k = weights, logits, top_k
        scores, chosen = logits.flatten(0, 1).float().sort(dim=-1, descending=True, stable=True)
        self.by_token, self.chosen = scores[:, :top_k].softmax(-1), chosen[:, :top_k]
        experts, self.order = self.chosen.flatten().sort(stable=True)
        self.places = self.order.argsort()
        self.shares = self.by_token.flatten()[self.order, None]
        super().__init__(torch.searchsorted(experts, torch.arange(logits.shape[-1] + 1, device=logits.device)))

    def spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.order // self.top_k).contiguous()

    def gather(self, rows: Tensor) -> Tensor:
        return self._unsorted(rows).sum(1)

    def logits_gradient(self, of_shares: Tensor) -> Tensor:
        of_shares = self._unsorted(of_shares)
        of_scores = self.by_token * (of_shares - (self.by_token * of_shares).sum(1, keepdim=True))
        everyone = of_scores.new_zeros(len(of_scores), self.count)
        return everyone.scatter_(1, self.chosen, of_scores).view(self.logits.shape)

    def _unsorted(self, rows: Tensor) -> Tensor:
        """[tokens, top_k, ...]. Adding rows straight into their tokens would give other bits on each run."""
        return rows.index_select(0, self.places).view(*self.chosen.shape, *rows.shape[1:])


def _prepared(inputs: Sequence[Any], top_k: int, dtype: torch.dtype) -> tuple[_Dense | _Routed, Tensor]:
    x, *weights, logits = inputs
    weights = [weight.to(dtype) for weight in weights]
    experts = _Dense(weights) if logits is None else _Routed(weights, logits, top_k)
    return experts, x.reshape(x.shape[:-1].numel(), x.shape[-1]).to(dtype)


def _shared_out(hidden: Tensor, shares: Tensor | None) -> Tensor:
    return hidden if shares is None else hidden.mul_(shares)


def _forward(inputs: Sequence[Any], top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """`inputs` are x, the three weights, and the router's logits or None. Returns the result and the projections."""
    x, dtype = inputs[0], common_dtype(*inputs[:4])
    with torch.autocast(x.device.type, enabled=False):
        experts, tokens = _prepared(inputs, top_k, dtype)
        rows = experts.spread(tokens)
        gate, up = (experts.times(rows, weight) for weight in experts.weights[:2])
        hidden = _shared_out(glu._forward(gate, up, False), experts.shares)
        return experts.gather(experts.times(hidden, experts.weights[2])).view(x.shape).detach(), gate, up


def _gate_gradients(gate: Tensor, up: Tensor, of_hidden: Tensor) -> tuple[Tensor, Tensor]:
    of_gate, of_up, count = torch.empty_like(gate), torch.empty_like(up), gate.numel()
    block, _, warps, _, _ = configs.GLU_BACKWARD
    glu.backward.launch(
        -(-count // block), warps, gate, up, of_hidden, of_gate, of_up, 0, 0, 0, count, False, True, block
    )
    return of_gate, of_up


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.top_k = arguments
        y, gate, up = _forward(inputs, ctx.top_k)
        ctx.save_for_backward(*inputs, gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        *inputs, gate, up = ctx.saved_tensors
        found: list[Tensor | None] = [None] * 6
        for_x, for_gate, for_up, for_down, for_logits = ctx.needs_input_grad[:5]
        with torch.autocast(dy.device.type, enabled=False):
            experts, tokens = _prepared(inputs, ctx.top_k, gate.dtype)
            gate_weight, up_weight, down_weight = experts.weights
            of_rows = experts.spread(dy.reshape(tokens.shape))
            hidden = glu._forward(gate, up, False) if for_down or for_logits else gate
            of_hidden = experts.times(of_rows, down_weight.mT) if for_x or for_gate or for_up or for_logits else gate
            if for_logits and isinstance(experts, _Routed):
                found[4] = experts.logits_gradient((of_hidden.float() * hidden).sum(1))
            if for_down:
                found[3] = experts.outer(_shared_out(hidden, experts.shares), of_rows, inputs[3].dtype)
            del hidden, of_rows
            if not (for_x or for_gate or for_up):
                return tuple(found)
            of_gate, of_up = _gate_gradients(gate, up, _shared_out(of_hidden, experts.shares))
            del of_hidden
            if for_x:
                of_rows = experts.times(of_gate, gate_weight.mT).add_(experts.times(of_up, up_weight.mT))
                found[0] = experts.gather(of_rows).view(inputs[0].shape)
            if for_gate or for_up:
                rows = experts.spread(tokens)
                found[1] = experts.outer(rows, of_gate, inputs[1].dtype) if for_gate else None
                found[2] = experts.outer(rows, of_up, inputs[2].dtype) if for_up else None
        return tuple(found)


def _run(inputs: Sequence[Any], top_k: int) -> Any:
    return _Mlp.apply(*inputs, top_k) if needs_grad(*inputs) else _forward(inputs, top_k)[0]


def swiglu_mlp(x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor) -> Any:
    return _run((x, gate_weight, up_weight, down_weight, None), 1)


def momoe(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, down_weight: Tensor, router_logits: Tensor, top_k: int
) -> Any:
    return _run((x, gate_weight, up_weight, down_weight, router_logits), top_k)
