"""Answers the calls that TRL's trainers make with `fused_lm_head=True`, for which TRL gives the model a forward."""

import dataclasses
import functools
from typing import Any

from popcorn.hf.batch import shifted
from popcorn.hf.routes import head_route
from popcorn.hf.scoring import IGNORED, OPTIONS, token_scores
from popcorn.hf.wrappers import closure_of, home, links, redirected

# The fields of TRL's result that it computes on request, and the scores that they come from.
_SCORES = {"entropy": "entropy", "mean_logits": "mean", "is_top1": "top", "log_sum_sq_probs": "collision"}
_FIELDS = {*_SCORES, "loss", "log_probs", "label_mask", "score_log_probs", "aux_loss"}
_SETTINGS = {"temperature", "outputs", "cast_lm_head_to_fp32", "logit_scale"}
_RESULT = "FusedCausalLMOutput"


def trls_forward(model: Any) -> Any:
    """The one that was added last, if any."""
    return next((link for link in links(vars(model).get("forward")) if home(link).startswith("trl.")), None)


def obstacle(own: Any) -> str | None:
    settings, result = closure_of(own), own.__globals__.get(_RESULT)
    known = dataclasses.is_dataclass(result) and {field.name for field in dataclasses.fields(result)} <= _FIELDS
    if not (known and settings.keys() >= _SETTINGS and {*settings["outputs"]} <= {*_SCORES, "log_probs"}):
        return "this version of TRL gives the model a forward that is not known"
    if settings["cast_lm_head_to_fp32"]:
        return "it casts the head to float32"
    return None if settings["logit_scale"] == 1 else "its config scales the logits"


def install(model: Any, own: Any) -> None:
    settings, result = closure_of(own), own.__globals__[_RESULT]
    fields = [name for name in settings["outputs"] if name in _SCORES]
    names, temperature = tuple(_SCORES[name] for name in fields), settings["temperature"]
    # Such as the tokens to normalise over, or labels that are shifted already.
    unserved = [*own.__kwdefaults__.keys() - {"fused_lm_head", "labels", "num_items_in_batch"}, "output_router_logits"]

    @functools.wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = kwargs.get("fused_lm_head") and kwargs.get("labels") is not None and hasattr(self, OPTIONS)
        plain = asked and not args and all(kwargs.get(name) is None for name in unserved)
        if not plain or head_route(self.lm_head) != "fused":
            return own(self, *args, **kwargs)
        given = {name: value for name, value in kwargs.items() if name not in (*unserved, "fused_lm_head")}
        targets, items = shifted(given.pop("labels")), given.pop("num_items_in_batch", None)
        wanted = targets != IGNORED
        scores = token_scores(self, given, targets, wanted, names, temperature)
        if "top" in scores:
            scores["top"] = scores["top"] == targets
        if "mean" in scores:
            scores["mean"] = scores["mean"].detach()
        return result(
            loss=-scores["logprobs"].sum() / (wanted.sum().clamp(min=1) if items is None else items),
            log_probs=scores["logprobs"][:, :-1],
            label_mask=wanted[:, :-1],
            **{name: scores[_SCORES[name]][:, :-1] for name in fields},
        )

    _exchange(model, own, forward)


def remove(model: Any) -> None:
    for link in links(vars(model).get("forward")):
        if home(link) == __name__:
            return _exchange(model, link, link.__wrapped__)


def _exchange(model: Any, old: Any, new: Any) -> None:
    vars(model).update({name: redirected(value, model, [old], new) for name, value in vars(model).items()})
