"""Kinds of model, as the calls that they make, for the page's first view."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from popcorn.declare.case import Case
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.spec import Dims, OpSpec


class Step(NamedTuple):
    label: str
    tokens: int
    grad: bool


STEPS = (
    Step("training, 4,096 tokens", 4096, True),
    Step("training, 1,024 tokens", 1024, True),
    Step("training, 16,384 tokens", 16384, True),
    Step("decoding, 16 sequences", 16, False),
    Step("decoding, 1 sequence", 1, False),
)


class Part(NamedTuple):
    """`changes` and `float32` are as in a `Use`. With `training` set, it is only in steps that do, or do not, train.

    A `lean` op is called as the patch calls it, so as not to build its large temporary.
    """

    role: str
    op: str
    dims: Dims
    changes: Mapping[str, Any] = {}
    float32: tuple[str, ...] = ()
    training: bool | None = None
    lean: bool = False

    def is_in(self, step: Step) -> bool:
        return self.training in (None, step.grad)

    def cases(self, spec: OpSpec, step: Step) -> Iterator[Case]:
        """At the step's tokens, and then at twice and half as many."""
        for tokens in (step.tokens, 2 * step.tokens, math.ceil(step.tokens / 2)):
            case = usual_case(spec, dims_for(spec, tokens, self.dims), "bfloat16", step.grad, dict(self.changes))
            yield case._replace(dtypes=case.dtypes | dict.fromkeys(self.float32, "float32"))


def _loss(hidden: int, vocab: int) -> Part:
    return Part("head and loss", "linear_cross_entropy", {"hidden": hidden, "vocab": vocab}, training=True, lean=True)


_HEADS = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
_ATTENTION = [Part("rotary embedding", "rope", _HEADS), Part("attention", "attn", _HEADS, {"causal": True})]
_NORM = Part("norm", "rms_norm", {"normalized_shape": 4096})
_CONVOLUTION = Part("short convolution", "causal_conv1d", {"channels": 8192, "width": 4}, training=True)
_RECURRENCE = Part(
    "recurrence", "gated_delta_rule", {"heads": 16, "value_heads": 32, "key_dim": 128, "value_dim": 128}, training=True
)
_STATE = {"initial_state": True, "output_final_state": True}

# Each kind's name: whose sizes it has, and its parts.
MODELS: dict[str, tuple[str, list[Part]]] = {
    "Llama, Mistral, Qwen": (
        "the sizes of Llama 3 8B",
        [
            _NORM,
            Part("residual and norm", "add_rms_norm", {"hidden": 4096}),
            *_ATTENTION,
            Part("MLP's activation", "swiglu", {"hidden": 14336}),
            _loss(4096, 128256),
        ],
    ),
    "Gemma": (
        "timed sizes near those of Gemma 2 9B, and the head of Gemma 3 1B",
        [
            _NORM._replace(float32=("weight",)),
            Part("rotary embedding", "rope", {"q_heads": 16, "kv_heads": 8, "head_dim": 256}),
            Part("soft-capped attention", "attn", _HEADS, {"causal": True, "softcap": 50.0}),
            Part("MLP's activation", "geglu", {"hidden": 14336}),
            _loss(1152, 262144),
        ],
    ),
    "GPT-2": (
        "the sizes of GPT-2 small, without its attention",
        [
            Part("norm", "layer_norm", {"normalized_shape": 768}),
            Part("MLP's activation", "gelu", {"hidden": 3072}, {"approximate": "tanh"}),
            _loss(768, 50257),
        ],
    ),
    "Mixture of experts": (
        "the experts of OLMoE 1B-7B, two to a token, among the layers of Llama 3 8B",
        [_NORM, *_ATTENTION, Part("experts", "momoe", {"experts": 64, "hidden": 2048, "intermediate": 1024})],
    ),
    "Linear attention": (
        "the sizes of Qwen3-Next's gated delta layers",
        [
            _CONVOLUTION,
            _CONVOLUTION._replace(changes=_STATE | {"activation": "silu", "bias": False}, training=False),
            _RECURRENCE,
            _RECURRENCE._replace(changes=_STATE, float32=("g", "beta", "initial_state"), training=False),
            Part("gated norm", "rms_norm_gated", {"hidden": 128}),
        ],
    ),
}
