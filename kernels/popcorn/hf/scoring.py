"""From a batch to numbers for each token, with no work on padding and no logits."""

from typing import Any

import torch
from torch import Tensor

from popcorn import ArgumentError
from popcorn.hf.batch import Batch, tokens_of
from popcorn.hf.routes import in_place_of_product
from popcorn.hf.swap import recipe
from popcorn.hf.tokenwise import is_tokenwise
from popcorn.nn.logprobs import linear_logprobs

IGNORED = -100
# The attribute in which a patched model keeps the arguments of its `patch`.
OPTIONS = "_popcorn_options"
# The attribute in which a trainer leaves a function of the model and its call's arguments. It gives the result of that
# call, or None for the usual one with logits.
REQUEST = "_popcorn_request"
STATISTICS = ("entropy", "top", "mean")


def is_direct(model: Any) -> bool:
    """Whether its logits are `lm_head` of `model`'s result, and nothing is added to their loss."""
    return recipe(model)[0].__name__ == "causal_forward" and not getattr(model.config, "output_router_logits", False)


def token_scores(
    model: Any, given: dict[str, Any], targets: Tensor, wanted: Tensor, names: tuple[str, ...], temperature: float = 1.0
) -> dict[str, Tensor]:
    """Gives "logprobs" and `names`, each like `targets` and 0 where it is not `wanted`.

    `names` are of STATISTICS and "collision", the logarithm of the sum of the squared probabilities.
    `given` is for the base model, and the head's route must be "fused".
    """
    given = given | {"use_cache": False}
    given.pop("return_dict", None)
    places = torch.arange(targets.numel(), device=targets.device).view(targets.shape).where(wanted, IGNORED)
    hidden, places = _hidden_states(model, given, places)
    # A row that is not wanted reads from and writes to one place past the end.
    places = places.where(places != IGNORED, targets.numel())
    labels = torch.cat((targets.flatten(), targets.new_full((1,), IGNORED))).to(places.device)[places]
    softcap = getattr(model.config, "final_logit_softcapping", None)
    found: dict[str, Tensor] = {}

    def work(linear: Any, x: Tensor) -> Tensor:
        inputs = (x.to(linear.weight.device), linear.weight, labels.to(linear.weight.device), linear.bias, IGNORED)
        results = linear_logprobs(*inputs, temperature, softcap, return_stats=bool(names))
        if names:
            found.update(zip(STATISTICS, results[1:4], strict=True))
        if "collision" in names:
            with torch.no_grad():
                found["collision"] = 2 * results[0] - linear_logprobs(*inputs, temperature / 2, softcap)
        logprobs: Tensor = results[0] if names else results
        return logprobs

    def spread(values: Tensor) -> Tensor:
        every = values.new_zeros(targets.numel() + 1).scatter(0, places.flatten().to(values.device), values.flatten())
        return every[:-1].view(targets.shape).to(targets.device)

    found["logprobs"] = in_place_of_product(model.lm_head, hidden, work)
    return {name: spread(found[name]) for name in ("logprobs", *names)}


def _hidden_states(model: Any, given: dict[str, Any], places: Tensor) -> tuple[Tensor, Tensor]:
    """The rows for the head, and each one's place in the batch."""
    on, tokens = getattr(model, OPTIONS), None if torch.compiler.is_compiling() else tokens_of(given)
    if tokens is None or tokens.shape[:2] != places.shape or not is_tokenwise(model.lm_head):
        hidden = model.model(**given, return_dict=True).last_hidden_state
        if hidden.shape[:2] != places.shape:
            raise ArgumentError(f"expected labels of shape {list(hidden.shape[:2])}, got {list(places.shape)}")
        return hidden, places.to(hidden.device)
    batch = Batch(model.model, given, tokens, places.to(tokens.device), on["attn_varlen"], on["unpad"], any_mode=True)
    return batch.for_head(model.model(**batch.given, return_dict=True).last_hidden_state, on["skip_unlabelled"])
