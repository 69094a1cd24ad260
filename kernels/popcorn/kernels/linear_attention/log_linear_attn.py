import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import ArgumentError, Domain, Rule, Sizes, Uniform, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import Arguments, Dims
from popcorn.kernels._gates import LogDecay
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._own_state import only
from popcorn.kernels.linear_attention._packed import each_sequence, sequence_count
from popcorn.kernels.linear_attention._stateful import (
    STATE_RULES,
    fit_states,
    head_dims,
    like_results,
    results,
    sequence_lengths,
    stateful,
)


@dataclass(frozen=True)
class _Offsets(Domain):
    """Within the first half of the positions that the levels reach."""

    def draw(self, request: Request) -> Tensor:
        return request.empty().random_(1, 2 ** (request.dims["levels"] - 2), generator=request.generator())


def _state_shape(given: Arguments) -> tuple[int, ...]:
    return *given["level_scales"].shape[2:], given["k"].shape[3], given["v"].shape[3]


def _lengths(tokens: int) -> Dims:
    lengths = sequence_lengths(tokens)
    return lengths | {"starts": lengths["states"]}


def _fit(dims: Dims) -> Dims:
    dims = fit_states(dims)
    return {**dims, "starts": dims["states"], "levels": max(dims["levels"], dims["seq"].bit_length() + 2)}


def require_levels(length: int, levels: int) -> None:
    if length and (needed := (length - 1).bit_length() + 1) > levels:
        raise ArgumentError(f"argument 'level_scales': expected {needed} levels for {length} tokens, got {levels}")


def _level(one: Tensor, other: Tensor) -> Tensor:
    """The height of two positions' lowest common ancestor in a binary tree."""
    return torch.bucketize(one ^ other, 2 ** torch.arange(62, device=one.device), right=True)


def _attend(resumed: bool, state: Tensor, offsets: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """`state[:, :, l]` is the decayed sum of k v^T over the tokens at level l from the last one seen.

    Unless `resumed`, the offsets are zeros, which saves waiting for the GPU to read them.
    """
    q, k, v, g, scales = inputs
    length, levels = scales.shape[2:]
    if length == 0 or len(q) == 0:
        return v * 1, state
    if resumed and offsets.min() < 0:
        raise ArgumentError(f"argument 'offsets': expected counts of tokens, got {offsets.tolist()}")
    require_levels(length + (int(offsets.max()) if resumed else 0), levels)
    positions = offsets[:, None, None] + torch.arange(length, device=q.device)
    new_levels = _level(positions[..., None], positions[..., None, :])
    # Summed pair by pair, since a difference of running sums would cancel.
    decays = g[..., None].expand(*g.shape, length).tril(-1).cumsum(2).exp().tril()
    output = (q @ k.mT * decays * scales.take_along_dim(new_levels, 3)) @ v

    # An old token is as far from a new one as the further of the two is from the last old one.
    last_old = (positions[..., :1] - 1).clamp(min=0)
    old_levels = _level(positions, last_old)[..., None].maximum(torch.arange(levels, device=q.device))
    survival = g.cumsum(2).exp()[..., None]
    weights = scales.take_along_dim(old_levels, 3) * survival
    output = output + torch.einsum("bhtlk,bhlkv->bhtv", weights[..., None] * q[..., None, :], state)

    old_shares = F.one_hot(old_levels[:, :, -1], levels) * survival[:, :, -1:]
    new_shares = F.one_hot(new_levels[:, :, -1], levels) * decays[:, :, -1, :, None]
    kept = torch.einsum("bhol,bhokv->bhlkv", old_shares, state)
    return output, kept + torch.einsum("bhtlk,bhtv->bhlkv", new_shares[..., None] * k[..., None, :], v)


_CHECKS = {
    "aligned": head_dims(2, 64, 32) | {"levels": 10, "batch": 2, "seq": 147},
    "odd": head_dims(3, 17, 19) | {"levels": 10, "batch": 2, "seq": 83},
    "long": head_dims(1, 128, 64) | {"levels": 15, "batch": 1, "seq": 1100},
}
# The defaults of FLA's log-linear Mamba-2.
_MODELS = [head_dims(64, 128, 64) | {"levels": 15}]
_RESUMED = {"initial_state": True, "offsets": True, "output_final_state": True}


@register_kernel(
    formula="o_t = sum_{i <= t} level_scales[t, bit_length(t xor i)] exp(g_{i+1} + ... + g_t) (q_t . k_i) v_i",
    **stateful(
        _MODELS,
        {"g": LogDecay(memory=64.0), "level_scales": Uniform(0.0, 2.0), "offsets": _Offsets()},
        options={},
        rules=(
            *STATE_RULES,
            Rule("offsets", "one for each initial state", lambda dims: dims.get("starts") == dims.get("states")),
        ),
        sizes=Sizes(
            _MODELS,
            _lengths,
            only(_CHECKS),
            scratch=("batch", "heads", "seq", "seq"),
            tokens=(256, 1024, 2048),
            fit=_fit,
            uses=[
                Use({}, ("g",)),
                Use({"cu_seqlens": True}, ("g",)),
                Use(_RESUMED, ("g", "initial_state"), grad=False, far={"seq": 300, "levels": 22}),
            ],
        ),
        lengths=("batch", "seq", "states", "boundaries", "starts"),
        empty_results=like_results(_state_shape),
    ),
)
def log_linear_attn(
    q: Float[Tensor, "batch seq heads key_dim"],
    k: Float[Tensor, "batch seq heads key_dim"],
    v: Float[Tensor, "batch seq heads value_dim"],
    g: Float[Tensor, "batch seq heads"],
    level_scales: Float[Tensor, "batch seq heads levels"],
    initial_state: Float[Tensor, "states heads levels key_dim value_dim"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
    offsets: Int[Tensor, "starts"] | None = None,
) -> (
    Float[Tensor, "batch seq heads value_dim"]
    | tuple[Float[Tensor, "batch seq heads value_dim"], Float[Tensor, "states heads levels key_dim value_dim"]]
):
    """Log-linear attention: gated linear attention with a scale for each level of a Fenwick tree over the past.

    An `initial_state` needs `offsets`, the number of tokens that each sequence has already seen.
    """
    count = sequence_count(q, cu_seqlens)
    if initial_state is None:
        initial_state = v.new_zeros(count, *level_scales.shape[2:], k.shape[3], v.shape[3])
    seen = q.new_zeros(count, dtype=torch.long) if offsets is None else offsets.long()
    attend = functools.partial(_attend, offsets is not None)
    output, state = each_sequence(attend, (q, k, v, g, level_scales), (widened(initial_state), seen), cu_seqlens)
    return results(output, state, v, output_final_state)
