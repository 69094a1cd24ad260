"""The forward of a causal language model, which goes from hidden states to the loss without the logits."""

import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from popcorn import ArgumentError
from popcorn.hf.batch import Batch, tokens_of
from popcorn.hf.own_head import own_forward
from popcorn.hf.routes import head_loss, head_route
from popcorn.hf.scoring import REQUEST
from popcorn.hf.swap import Forward, by_name
from popcorn.hf.tokenwise import is_tokenwise
from popcorn.hf.trainers import WATCHED
from popcorn.kernels import cross_entropy

_PASSED_ON = ("cache", "past_key_values", "hidden_states", "attentions")
# With these the model's own forward adds an auxiliary loss.
_ROUTERS = "output_router_logits"


def causal_forward(
    stock: Any,
    gemma: bool,
    fused: bool,
    plain: bool,
    varlen: bool = False,
    unpad: bool = False,
    labelled: bool = False,
    output: Any = None,
) -> Forward:
    """`fused` is the switch for the loss without logits, and `plain` for the loss from them.

    Pickles from earlier releases lack the rest: `attn_varlen`, `unpad`, `skip_unlabelled` and the result's class.
    """
    from transformers.loss.loss_utils import ForCausalLMLoss

    original = stock.forward
    parameters = list(inspect.signature(original).parameters.values())[1:]
    names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
    output_class = output or sys.modules[stock.__module__].CausalLMOutputWithPast
    passed_on = [name for name in _PASSED_ON if name in output_class.__dataclass_fields__]
    routed = own_forward(stock, "lm_head", None, False, False, labelled) if fused else None

    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        # A model around this one stands in for the head.
        if not isinstance(self.lm_head, torch.nn.Module):
            return original(self, *args, **kwargs)
        given = {**by_name(names, args), **kwargs}
        if (request := getattr(self, REQUEST, None)) is not None:
            if (answer := request(self, given)) is not None:
                return answer
            skip_logits = bool(skip_logits)
        if given.get(_ROUTERS) or getattr(self.config, _ROUTERS, False):
            return routed(self, *args, skip_logits=skip_logits, **kwargs) if routed else original(self, *args, **kwargs)
        labels, keep = given.pop("labels", None), given.pop("logits_to_keep", 0)
        if labels is None or self.loss_function is not ForCausalLMLoss or not (isinstance(keep, int) and keep == 0):
            if skip_logits:
                raise ArgumentError("skip_logits=True needs labels, the stock loss function and no logits_to_keep")
            return original(self, *args, **kwargs)
        route = head_route(self.lm_head) if fused and (self.training if skip_logits is None else skip_logits) else ""
        if route in ("", "logits") and not plain:
            return original(self, *args, **kwargs)
        as_object = given.pop("return_dict", None)
        targets, batch = _targets(labels, given), None
        if (varlen or labelled) and route in ("fused", "chunked") and not torch.compiler.is_compiling():
            tokens = tokens_of(given)
            if tokens is not None and type(targets) is Tensor and is_tokenwise(self.lm_head):
                targets = _one_a_token(targets, tokens)
                batch = Batch(self.model, given, tokens, targets, varlen, unpad)
        outputs = self.model(**(given if batch is None else batch.given), return_dict=True)
        hidden = outputs.last_hidden_state
        hidden, targets = (hidden, _one_a_token(targets, hidden)) if batch is None else batch.for_head(hidden, labelled)
        softcap = self.config.final_logit_softcapping if gemma else None
        loss, logits = _loss(self, route, hidden, targets, softcap, given)
        result = output_class(loss=loss, logits=logits, **{name: getattr(outputs, name) for name in passed_on})
        return result if (self.config.return_dict if as_object is None else as_object) else result.to_tuple()

    vars(forward)["other_methods"] = WATCHED
    return forward


def _targets(labels: Tensor, given: dict[str, Any]) -> Tensor:
    shifted: Tensor | None = given.get("shift_labels")
    # Cut after padding, a single row would stay a misaligned view, for which Triton compiles the loss again.
    return F.pad(labels[..., 1:], (0, 1), value=given.get("ignore_index", -100)) if shifted is None else shifted


def _one_a_token(targets: Tensor, tokens: Tensor) -> Tensor:
    if targets.numel() != tokens.shape[0] * tokens.shape[1]:
        raise ArgumentError(f"expected labels of shape {list(tokens.shape[:2])}, got {list(targets.shape)}")
    return targets.reshape(tokens.shape[:2]).to(tokens.device)


def _loss(
    model: Any, route: str, hidden: Tensor, targets: Tensor, softcap: float | None, given: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    head, ignored, items = model.lm_head, given.get("ignore_index", -100), given.get("num_items_in_batch")
    logits = None
    if route in ("fused", "chunked"):
        loss = head_loss(head, route, model.config.vocab_size, hidden, targets, ignored, 0.0, "mean", softcap)
    else:
        logits = head(hidden)
        logits = logits if softcap is None else torch.tanh(logits / softcap) * softcap
        targets = targets.to(logits.device)
        loss = cross_entropy(logits, targets, ignored)
    if items is not None:
        # Under gradient accumulation this batch's sum is divided by the labels of all the batches.
        counted = (targets != ignored).sum()
        loss = loss.where(counted > 0, 0.0) * (
            counted / (items.to(loss.device) if isinstance(items, Tensor) else items)
        )
    return loss, logits
