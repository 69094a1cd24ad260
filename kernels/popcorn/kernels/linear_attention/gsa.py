import torch
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import Rule, Uniform, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._gates import LogDecay
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._own_state import with_state
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._slots import SCORE_FACTORS, read_slots, slot_checks, slot_dims
from popcorn.kernels.linear_attention._stateful import STATE_RULES, like_results, results, scale_for


def _state_shape(given: Arguments) -> tuple[int, ...]:
    return *given["s"].shape[2:], given["k"].shape[3] + given["v"].shape[3]


def _empty_results(given: Arguments) -> object:
    output = given["v"].new_empty(*given["q"].shape[:3], given["v"].shape[3])
    return like_results(_state_shape, "output")(given | {"output": output})


@register_kernel(
    formula="[K V] = diag(exp(g)) [K V] + s [k v]^T, o = V^T softmax(scale * K q)",
    **with_state(
        _state_shape,
        # GSA 1.3B.
        [slot_dims(512, 512, 64, q_heads=4, kv_heads=4)],
        slot_checks({"q_heads": 4, "kv_heads": 2}, {"q_heads": 1, "kv_heads": 1}),
        # Models write with s = 1 - exp(g).
        {**SCORE_FACTORS, "s": Uniform(0.0, 0.3), "g": LogDecay(memory=8.0)},
        gates=["g"],
        rules=(
            *STATE_RULES,
            Rule(
                "q", "a multiple of kv_heads heads", lambda d: d["kv_heads"] > 0 and d["q_heads"] % d["kv_heads"] == 0
            ),
        ),
        widths=("key_dim", "value_dim", "slots"),
        empty_results=_empty_results,
    ),
)
def gsa(
    q: Float[Tensor, "batch seq q_heads key_dim"],
    k: Float[Tensor, "batch seq kv_heads key_dim"],
    v: Float[Tensor, "batch seq kv_heads value_dim"],
    s: Float[Tensor, "batch seq kv_heads slots"],
    g: Float[Tensor, "batch seq kv_heads slots"],
    softmax_scale: float | None = None,
    initial_state: Float[Tensor, "states kv_heads slots key_dim+value_dim"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq q_heads value_dim"]
    | tuple[Float[Tensor, "batch seq q_heads value_dim"], Float[Tensor, "states kv_heads slots key_dim+value_dim"]]
):
    """Gated slot attention: each slot decays by exp(g), and takes the token's key and value with weight `s`."""
    scale = scale_for(softmax_scale, q)

    def step(slots: Tensor, queries: Tensor, token: Tensor, s: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        slots = slots * g.exp()[..., None] + s[..., None] * token[..., None, :]
        return read_slots(queries, slots, scale), slots

    grouped = q.unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
    tokens = torch.cat((widened(k), widened(v)), -1)
    output, state = scan(step, (grouped, tokens, s, g), (*s.shape[2:], tokens.shape[3]), initial_state, cu_seqlens)
    return results(output.flatten(2, 3), state, v, output_final_state)
