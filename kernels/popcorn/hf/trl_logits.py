"""Serves the trainers of TRL 0.29 and 1.0, which read the model's logits.

One method of each does so. It runs as it is, on a stand-in for the logits that has what the method takes from them.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from popcorn.hf.batch import shifted
from popcorn.hf.rebind import rebinding_obstacle, rebound
from popcorn.hf.requests import asking
from popcorn.hf.routes import head_route
from popcorn.hf.scoring import IGNORED, STATISTICS, token_scores

# The stand-in is only right for code that has been read.
VERSIONS = ("0.29.", "1.0.")
_METHODS = {
    "SFTTrainer": "compute_loss",
    "DPOTrainer": "_compute_loss",
    "GRPOTrainer": "_get_per_token_logps_and_entropies",
}
_COLUMNS = ("logprobs", *STATISTICS)


class _Scores(Tensor):
    """Logits, but that the last axis has `_COLUMNS`. The temperature is in them already."""

    def column(self, name: str) -> Tensor:
        return self.as_subclass(Tensor)[..., _COLUMNS.index(name)].clone()

    def argmax(self, dim: Any = None, keepdim: bool = False) -> Tensor:
        return self.column("top").long()

    def mean(self, *dim: Any, **options: Any) -> Tensor:
        return self.column("mean")

    def __truediv__(self, temperature: Any) -> Tensor:
        return self

    def div_(self, other: Any, **options: Any) -> Tensor:
        return self


def _stock(trainer: Any) -> Any:
    trls = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.trainer."))
    return next((kind for kind in trls if kind.__name__ in _METHODS), None)


def obstacle(trainer: Any) -> str | None:
    stock, version, args = _stock(trainer), sys.modules["trl"].__version__, trainer.args
    if stock is None:
        return "it is none of TRL's SFT, DPO and GRPO trainers"
    if not version.startswith(VERSIONS):
        return f"how TRL {version} reaches its loss is not known"
    name, adapter = _METHODS[stock.__name__], getattr(trainer.model, "active_peft_config", None)
    if getattr(getattr(trainer, name), "__func__", None) is not getattr(stock, name):
        return f"its {name} is not TRL's own"
    sft = stock.__name__ == "SFTTrainer"
    causes = {
        "use_liger_kernel": args.use_liger_kernel,
        "torch_compile": args.torch_compile,
        "FSDP": trainer.is_fsdp_enabled,
        "DataParallel": args.n_gpu > 1,
        "prompt learning": getattr(adapter, "is_prompt_learning", False),
        "label smoothing or a loss function": sft and (trainer.label_smoother or trainer.compute_loss_func),
        "use_weighting": getattr(trainer, "use_weighting", False),
        "the loss type 'sft'": "sft" in getattr(trainer, "loss_types", ()),
    }
    cause = next((cause for cause, holds in causes.items() if holds), None)
    if cause:
        return f"with {cause}, TRL {version} needs the logits"
    return rebinding_obstacle(getattr(stock, name), "entropy_from_logits")


def methods(trainer: Any) -> dict[str, Callable[..., Any]]:
    """What the trainer gets in place of its own."""
    stock = _stock(trainer)
    name = _METHODS[stock.__name__]
    own = getattr(stock, name)
    signature, namespace = inspect.signature(own), inspect.unwrap(own).__globals__

    def reading(column: str, usual: Any) -> Any:
        return lambda logits, *rest: logits.column(column) if isinstance(logits, _Scores) else usual(logits, *rest)

    readers = {"selective_log_softmax": "logprobs", "entropy_from_logits": "entropy"}
    copy = rebound(own, **{reader: reading(column, namespace[reader]) for reader, column in readers.items()})

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(self, *args, **kwargs).arguments
        if arguments.get("return_outputs"):
            return own(self, *args, **kwargs)
        temperature = self.temperature if stock.__name__ == "GRPOTrainer" else 1.0
        with asking(self, lambda model, given: _answer(model, given, arguments.get("inputs", {}), temperature)):
            return copy(self, *args, **kwargs)

    return {name: method}


def _answer(model: Any, given: dict[str, Any], batch: dict[str, Any], temperature: float) -> Any:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    given, ids, mask = dict(given), given.get("input_ids"), given.get("attention_mask")
    if ids is None or "shift_labels" in given or head_route(model.lm_head) != "fused":
        return None
    labels, keep = given.pop("labels", None), given.pop("logits_to_keep", 0)
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask != 0
    if labels is not None:
        # SFT reports the entropy of every real token, labelled or not.
        targets = shifted(labels)
        wanted = real | (targets != IGNORED)
    else:
        # TRL 0.29's DPO may have cut the batch, whose mask then no longer fits.
        scored = batch["completion_mask"] != 0 if ids is batch.get("input_ids") else real
        targets = shifted(ids.where(scored, IGNORED))
        if keep:
            targets[:, :-keep] = IGNORED
        wanted = targets != IGNORED
    scores = token_scores(model, given, targets, wanted, STATISTICS, temperature)
    logprobs, items = scores["logprobs"], given.get("num_items_in_batch")
    loss = None if labels is None else -logprobs.sum() / ((targets != IGNORED).sum() if items is None else items)
    columns = [logprobs, *(scores[name].detach().to(logprobs.dtype) for name in STATISTICS)]
    return CausalLMOutputWithPast(loss=loss, logits=torch.stack(columns, -1).as_subclass(_Scores))
