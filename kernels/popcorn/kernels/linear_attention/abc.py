import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from popcorn import register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention._own_state import with_state
from popcorn.kernels.linear_attention._scan import scan
from popcorn.kernels.linear_attention._slots import SCORE_FACTORS, ScoreFactor, read_slots, slot_checks, slot_dims
from popcorn.kernels.linear_attention._stateful import results, scale_for


def _state_shape(given: Arguments) -> tuple[int, ...]:
    return *given["s"].shape[2:], given["k"].shape[3] + given["v"].shape[3] + 1


@register_kernel(
    formula="[K V]_m = sum_{i <= t} softmax_i(s_im) [k_i v_i], o = V^T softmax(scale * K q)",
    **with_state(
        _state_shape,
        # The defaults of FLA's ABC model.
        [slot_dims(256, 512, 64, heads=4)],
        slot_checks({"heads": 2}, {"heads": 1}),
        {**SCORE_FACTORS, "s": ScoreFactor()},
        widths=("key_dim", "value_dim", "slots"),
    ),
)
def abc(
    q: Float[Tensor, "batch seq heads key_dim"],
    k: Float[Tensor, "batch seq heads key_dim"],
    v: Float[Tensor, "batch seq heads value_dim"],
    s: Float[Tensor, "batch seq heads slots"],
    softmax_scale: float | None = None,
    initial_state: Float[Tensor, "states heads slots key_dim+value_dim+1"] | None = None,
    output_final_state: bool = False,
    cu_seqlens: Int[Tensor, "boundaries"] | None = None,
) -> (
    Float[Tensor, "batch seq heads value_dim"]
    | tuple[Float[Tensor, "batch seq heads value_dim"], Float[Tensor, "states heads slots key_dim+value_dim+1"]]
):
    """Attention with bounded-memory control: each slot is the mean of the tokens so far, weighted by exp(s).

    A slot's state is its key, its value, and then the logarithm of its total weight.
    """
    scale = scale_for(softmax_scale, q)

    def step(state: Tensor, q: Tensor, token: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
        slots, total, score = state[..., :-1], state[..., -1:], s[..., None]
        slots = slots * (total - score).sigmoid() + (score - total).sigmoid() * token[..., None, :]
        output = read_slots(q[..., None, :], slots, scale).squeeze(-2)
        return output, torch.cat((slots, total.logaddexp(score)), -1)

    tokens = torch.cat((widened(k), widened(v)), -1)
    if initial_state is None:
        count = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        initial_state = F.pad(tokens.new_zeros(count, *s.shape[2:], tokens.shape[3]), (0, 1), value=-torch.inf)
    output, state = scan(step, (q, tokens, s), initial_state.shape[1:], initial_state, cu_seqlens)
    return results(output, state, v, output_final_state)
