import torch
from jaxtyping import Float
from torch import Tensor

from popcorn import Sizes, Uniform, Use, register_kernel
from popcorn.declare.spec import Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.linear_attention import _test_time
from popcorn.kernels.linear_attention._own_state import only
from popcorn.kernels.linear_attention._scan import no_autocast, scan
from popcorn.kernels.linear_attention._stateful import sequence_lengths
from popcorn.kernels.linear_attention._test_time import loss_terms, with_own_norm

GATES = ("theta", "alpha", "eta")


def _empty_results(given: Arguments) -> tuple[Tensor, Tensor | None]:
    v = given["v"]
    state = widened(v.new_empty(v.shape[0], *v.shape[2:], v.shape[3]))
    return v.new_empty(v.shape), state if given["output_final_state"] else None


def _step(state: Tensor, q: Tensor, k: Tensor, surprise: Tensor, alpha: Tensor, eta: Tensor) -> tuple[Tensor, Tensor]:
    memory, momentum = state
    momentum = eta[..., None, None] * momentum - k[..., None] * surprise[..., None, :]
    memory = (1 - alpha[..., None, None]) * memory + momentum
    return (q[..., None, :] @ memory).squeeze(-2), torch.stack((memory, momentum))


@register_kernel(
    formula="S = eta S - 2 theta k u^T, M = (1 - alpha) M + S, o = y + LN(y) for y = M^T q; "
    "u is the surprise at v - k of the M that began the chunk",
    inputs={
        **_test_time.MEMORY_INPUTS,
        "theta": _test_time.LEARNING_RATE,
        "alpha": Uniform(0.0, 0.1),
        "eta": Uniform(0.5, 0.95),
    },
    options={"eps": _test_time.EPS, "chunk_size": _test_time.MINI_BATCH},
    sized_by=["chunk_size"],
    sizes=Sizes(
        _test_time.MODELS,
        sequence_lengths,
        # Over several thousand tokens one rounding grows until the reference disagrees with itself.
        only(_test_time.CHECKS | {"far": {"heads": 1, "head_dim": 16, "seq": 1100}}),
        tokens=(1, 256, 1024),
        uses=[Use({}, GATES), Use({"initial_state": True, "output_final_state": True}, (*GATES, "initial_state"))],
    ),
    lengths=("batch", "seq"),
    widths=("head_dim",),
    rows="batch",
    follows_autocast=False,
    empty_results=_empty_results,
)
def titans_linear(
    q: Float[Tensor, "batch seq heads head_dim"],
    k: Float[Tensor, "batch seq heads head_dim"],
    v: Float[Tensor, "batch seq heads head_dim"],
    w: Float[Tensor, "heads head_dim"],
    b: Float[Tensor, "heads head_dim"],
    theta: Float[Tensor, "batch seq heads"],
    alpha: Float[Tensor, "batch seq heads"],
    eta: Float[Tensor, "batch seq heads"],
    eps: float = 1e-6,
    chunk_size: int = 16,
    initial_state: Float[Tensor, "batch heads head_dim head_dim"] | None = None,
    output_final_state: bool = False,
) -> tuple[Float[Tensor, "batch seq heads head_dim"], Float[Tensor, "batch heads head_dim head_dim"] | None]:
    """Titans' linear memory, with learning rate `theta`, forgetting `alpha` and momentum `eta`.

    The state is the memory alone: every call starts a chunk, with no momentum.
    """
    width = q.shape[3]
    memory = widened(v.new_zeros(len(v), *w.shape, width) if initial_state is None else initial_state)
    state, outputs = torch.stack((memory, torch.zeros_like(memory))), []
    chunks = (widened(tensor).split(chunk_size, 1) for tensor in (q, k, v, theta, alpha, eta))
    for queries, keys, values, rates, *gates in zip(*chunks, strict=True):
        with no_autocast(q):
            prediction = torch.einsum("bthk,bhkv->bthv", keys, state[0])
        pull, absorbed, deviation = loss_terms(prediction, values - keys, w, b, eps)
        # The op is defined so, though the true gradient would divide both terms by the deviation.
        surprise = 2 * rates[..., None] * (width * pull - absorbed / deviation)
        output, state = scan(_step, (queries, keys, surprise, *gates), state.shape[1:], state)
        outputs.append(output)
    output = with_own_norm(torch.cat(outputs, 1), w, b, eps).to(v.dtype)
    return output, state[0].clone() if output_final_state else None
