from jaxtyping import Bool, Float, Int
from torch import Tensor

from popcorn import Free, Labels, Logits, Sizes, register_kernel
from popcorn.declare.spec import FAR
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import POSITIVE, VOCABULARIES


def _batch_and_response(tokens: int) -> dict[str, int]:
    batch = 3 if tokens % 3 == 0 else max(1, tokens // 256)
    return {"batch": batch, "response": -(-tokens // batch)}


@register_kernel(
    formula="log_softmax(logits[:, :-1] / temperature)[input_ids] * mask",
    inputs={"logits": Logits(), "input_ids": Labels("vocab")},
    options={"temperature": Free(probe=1.7, low=POSITIVE)},
    sizes=Sizes(
        models=[{"vocab": size} for size in VOCABULARIES[:3]],
        lengths=_batch_and_response,
        checks={"far": {"response": FAR}, "many": {"vocab": 64, "batch": 2**16 + 1, "response": 2}},
    ),
    lengths=("batch", "response"),
    rows="batch",
    follows_autocast=False,
)
def selective_log_softmax(
    logits: Float[Tensor, "batch response+1 vocab"],
    input_ids: Int[Tensor, "batch response"],
    temperature: float = 0.9,
    mask: Bool[Tensor, "batch response"] | None = None,
) -> Float[Tensor, "batch response"]:
    """The log-probability of each sampled token, and 0 where `mask` is false. The last position predicts nothing."""
    scores = (widened(logits[:, :-1]) / temperature).log_softmax(-1)
    chosen = scores.gather(-1, input_ids.long()[..., None])[..., 0]
    return chosen if mask is None else chosen.masked_fill(~mask, 0.0)
