"""What the attention ops declare alike."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from popcorn import Activation, Defaulted, Parameter, Random, Rule, Switch
from popcorn.declare.spec import Arguments, Dims

LONGEST = 2**31 - 1
# Fused kernels find a row's maximum before they scale it, which is right only for a positive scale.
SCALE = Defaulted(off=None, on=0.2, probe=0.37, low=sys.float_info.min)
WINDOW = Switch(off=None, on=48, probe=5, low=1, high=LONGEST)
OPTIONS = {
    "softmax_scale": SCALE,
    "window_size": WINDOW,
    "softcap": Switch(off=None, on=50.0, probe=1.5, low=sys.float_info.min),
    "dropout_p": Random(off=0.0, on=0.1, probe=0.5, low=0.0, high=1.0),
}
GROUPS = Rule(
    "k", "a count of kv_heads that divides q_heads", lambda d: d["kv_heads"] > 0 and d["q_heads"] % d["kv_heads"] == 0
)
HAS_WIDTH = Rule("q", "heads with at least one feature", lambda d: d.get("head_dim", d.get("key_dim")) != 0)
ROUNDED = (2.0, "a fused kernel rounds its probabilities to the inputs' dtype, and its backward reads a rounded output")
NO_WIDE_ROWS = dict.fromkeys(("wide", "wide-odd", "widest", "huge"))


@dataclass(frozen=True)
class Heads(Activation):
    """Queries, keys or values. Each is shifted alone: the products of two shifts leave half precision no digits."""

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        usual = super().hard_values(tensor, options)
        apart = {name.replace("values around", "{name} around"): values for name, values in usual.items()}
        return apart | {"values of deviation 3": tensor * 3}


@dataclass(frozen=True)
class Sinks(Parameter):
    """Logits that take a fair share of the weight beside a few hundred keys."""

    mean: float = 3.0
    std: float = 2.0

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        far = {"sinks 200 lower": tensor - 200, "sinks 200 higher": tensor + 200}
        return super().hard_values(tensor, options) | far


QKV = dict.fromkeys("qkv", Heads())


def like_q(given: Arguments) -> Tensor:
    """The `empty_results` of a reference that must keep its loop over blocks when compiled, or hold every score."""
    empty: Tensor = given["q"].new_empty(given["q"].shape)
    return empty


def heads(q_heads: int, kv_heads: int, head_dim: int) -> dict[str, int]:
    return {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim}


# Llama 3 8B, Llama 3.2 1B, Gemma 2 9B.
MODELS = (heads(32, 8, 128), heads(32, 8, 64), heads(16, 8, 256))


def sequences(tokens: int, longest: int = 4096) -> dict[str, int]:
    batch = 3 if tokens % 3 == 0 else max(1, tokens // longest)
    return {"batch": batch, "seq": tokens // batch}


# The first two cross a block of 128 queries, and end inside one.
CHECKS: Mapping[str, Dims | None] = {
    "aligned": heads(6, 2, 80) | {"batch": 2, "seq": 150},
    "odd": heads(3, 1, 17) | {"batch": 2, "seq": 150},
    "long": heads(2, 2, 64) | {"batch": 1, "seq": 1100},
    "broad": heads(4, 2, 256) | {"batch": 1, "seq": 150},
    "many": heads(16, 16, 16) | {"batch": 4100, "seq": 3},
    **NO_WIDE_ROWS,
}
