from dataclasses import dataclass
from typing import ClassVar

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from popcorn import Domain, Rule, Sizes, Use, register_kernel
from popcorn.declare.domains import Request
from popcorn.declare.spec import FAR, Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.attention._declaring import (
    GROUPS,
    HAS_WIDTH,
    MODELS,
    NO_WIDE_ROWS,
    OPTIONS,
    ROUNDED,
    Heads,
    Sinks,
    heads,
)
from popcorn.kernels.linear_attention._scan import no_autocast
from popcorn.kernels.positional import Table

BATCHES, TIMED_CAPACITY = (1, 32), 2048


@dataclass(frozen=True)
class Places(Domain):
    """Places in a cache, as shares of its capacity. The first sequence has `first`, and the others up to `last`."""

    first: float
    last: float
    follows_dims: ClassVar[bool] = True

    def draw(self, request: Request) -> Tensor:
        shares = request.empty(torch.float64).uniform_(generator=request.generator())
        shares[:1] = 0
        return ((self.first + shares * (self.last - self.first)) * request.dims["capacity"]).to(request.dtype)


def _lengths(tokens: int) -> dict[str, int]:
    """A count that is no timed batch is a length, so that a short check still splits a cache."""
    return {"batch": tokens, "capacity": TIMED_CAPACITY} if tokens in BATCHES else {"batch": 3, "capacity": tokens}


def _between(cache: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    places = torch.arange(cache.shape[2], device=cache.device)
    return (places >= starts[:, None]) & (places < ends[:, None])


def _unwritten(given: Arguments) -> Arguments:
    starts, ends = given["starts"] + 1, given["ends"] - 1
    written = _between(given["k_cache"], starts, ends)[:, None, :, None]
    caches = {name: given[name].where(written, torch.nan) for name in ("k_cache", "v_cache")}
    return caches | {"starts": starts, "ends": ends}


def _use(**changes: object) -> Use:
    return Use(changes, tokens=BATCHES[:1], grad=False, float16=True)


@register_kernel(
    formula="softmax(softcap * tanh(scale * rope(q) K^T / softcap), sinks) V, for K = [k_cache[starts:ends], rope(k)]",
    inputs={
        **dict.fromkeys(("q", "k", "v", "k_cache", "v_cache"), Heads()),
        "starts": Places(0.0, 0.4),
        "ends": Places(1.0, 0.5),
        "cos": Table(sine=False, doubled=True),
        "sin": Table(sine=True, doubled=True),
        "sinks": Sinks(),
    },
    options={name: OPTIONS[name] for name in ("softmax_scale", "window_size", "softcap")},
    rules=[GROUPS, HAS_WIDTH, Rule("q", "an even head_dim", lambda dims: dims["head_dim"] % 2 == 0)],
    hard_values={
        "nothing cached": lambda given: {"ends": given["starts"].clone()},
        "one key cached": lambda given: {"ends": given["starts"] + 1},
        "starts past ends": lambda given: {"starts": given["ends"] + 3},
        "spans past the cache": lambda given: {"starts": given["starts"] - 9, "ends": given["ends"] + 9},
        "NaN outside the spans": _unwritten,
    },
    sizes=Sizes(
        MODELS,
        _lengths,
        {
            "aligned": heads(6, 2, 80) | {"batch": 2, "capacity": 300},
            "odd": heads(3, 1, 18) | {"batch": 2, "capacity": 150},
            "long": heads(2, 2, 64) | {"batch": 1, "capacity": 9000},
            "broad": heads(20, 1, 256) | {"batch": 1, "capacity": 150},
            "many": heads(16, 16, 16) | {"batch": 4100, "capacity": 3},
            "far": {"batch": 1},
            **NO_WIDE_ROWS,
        },
        tokens=BATCHES,
        uses=[
            Use({}, grad=False, float16=True, far={"capacity": FAR}),
            _use(window_size=48),
            # Gemma 2's and gpt-oss's layers.
            _use(softcap=50.0),
            _use(window_size=48, softcap=50.0),
            _use(sinks=True),
            _use(window_size=48, sinks=True),
        ],
    ),
    lengths=("batch", "capacity"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    slack=ROUNDED,
    reads_tables=True,
)
def decode_attn(
    q: Float[Tensor, "batch q_heads head_dim"],
    k: Float[Tensor, "batch kv_heads head_dim"],
    v: Float[Tensor, "batch kv_heads head_dim"],
    k_cache: Float[Tensor, "batch kv_heads capacity head_dim"],
    v_cache: Float[Tensor, "batch kv_heads capacity head_dim"],
    starts: Int64[Tensor, "batch"],
    ends: Int64[Tensor, "batch"],
    cos: Float[Tensor, "batch head_dim"],
    sin: Float[Tensor, "batch head_dim"],
    softmax_scale: float | None = None,
    window_size: int | None = None,
    softcap: float | None = None,
    sinks: Float[Tensor, "q_heads"] | None = None,
) -> tuple[Float[Tensor, "batch q_heads head_dim"], Float[Tensor, "batch kv_heads head_dim"]]:
    """One new token of each sequence attends to itself and a preallocated cache, whose lengths stay on the device.

    `q` and `k` are first rotated as in `rope`. The token stands at `ends`, and sees the cache from `starts` up to
    there, or with a window its last `window_size - 1` places. The rest of the cache may hold anything. Returns the
    result and the rotated key, which the caller stores: the cache is only read.
    """

    def rotated(x: Tensor) -> Tensor:
        first, second = widened(x).chunk(2, -1)
        return widened(x) * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

    def joined(cache: Tensor, new: Tensor) -> Tensor:
        return torch.cat((widened(cache).where(seen[:, None, :, None], 0), new[:, :, None]), 2).to(queries.dtype)

    seen = _between(k_cache, starts if window_size is None else starts.maximum(ends - (window_size - 1)), ends)
    # The key is rounded as the cache will hold it.
    queries, key = rotated(q).unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])), rotated(k).to(k.dtype)
    with no_autocast(q):
        scores = queries @ joined(k_cache, widened(key)).mT
        scores = scores * (q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale)
        scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
        scores = scores.where(torch.nn.functional.pad(seen, (0, 1), value=True)[:, None, None], -torch.inf)
        if sinks is not None:
            column = sinks.to(scores.dtype).view(*scores.shape[1:3], 1).expand(*scores.shape[:3], 1)
            scores = torch.cat((scores, column), -1)
        output = scores.softmax(-1)[..., : k_cache.shape[2] + 1] @ joined(v_cache, widened(v))
    return output.flatten(1, 2).to(q.dtype), key
