from jaxtyping import Bool, Float, Int
from torch import Tensor

from popcorn import Free, Labels, Logits, Sizes, register_kernel
from popcorn.declare.spec import FAR, Arguments
from popcorn.kernels._precision import widened
from popcorn.kernels.loss import POSITIVE, VOCABULARIES


def _batch_and_response(tokens: int) -> dict[str, int]:
    batch = 3 if tokens % 3 == 0 else max(1, tokens // 256)
    return {"batch": batch, "response": -(-tokens // batch)}


def _temperature_left_out(given: Arguments) -> str | None:
    # A caller's own 0.9 is another object.
    left_out = given["temperature"] is selective_log_softmax.spec.signature.parameters["temperature"].default
    return "temperature is 0.9 by default; pass temperature=1.0 for the model's own probabilities" if left_out else None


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
    likely_mistake=_temperature_left_out,
)
def selective_log_softmax(
    logits: Float[Tensor, "batch response+1 vocab"],
    input_ids: Int[Tensor, "batch response"],
    temperature: float = 0.9,
    mask: Bool[Tensor, "batch response"] | None = None,
) -> Float[Tensor, "batch response"]:
    """The log-probability of each sampled token, and 0 where `mask` is false. The last position predicts nothing.

    The default temperature is 0.9, not 1. Pass 1.0 for the model's own probabilities.
    """
    scores = (widened(logits[:, :-1]) / temperature).log_softmax(-1)
    chosen = scores.gather(-1, input_ids.long()[..., None])[..., 0]
    return chosen if mask is None else chosen.masked_fill(~mask, 0.0)
