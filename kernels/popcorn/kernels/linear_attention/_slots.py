"""Softmax attention over a fixed number of slots, each of which holds a key and then a value."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from popcorn import Activation
from popcorn.declare.spec import Dims


@dataclass(frozen=True)
class ScoreFactor(Activation):
    """Queries, keys and slots. Their product feeds a softmax, so they are tried a few times larger, not hundreds."""

    def hard_values(self, tensor: Tensor, options: Mapping[str, Any]) -> dict[str, Tensor]:
        usual = super().hard_values(tensor, options)
        return {"deviation 3": tensor * 3} | {name: usual[name] for name in ("values near 1e-4", "some zeros")}


SCORE_FACTORS = dict.fromkeys(("q", "k", "initial_state"), ScoreFactor())


def slot_dims(key_dim: int, value_dim: int, slots: int, **others: int) -> Dims:
    return {"key_dim": key_dim, "value_dim": value_dim, "slots": slots, **others}


def slot_checks(heads: Dims, few_heads: Dims) -> dict[str, Dims]:
    return {
        "aligned": slot_dims(64, 80, 32, batch=2, seq=83, **heads),
        "odd": slot_dims(17, 19, 21, batch=2, seq=83, **heads),
        "long": slot_dims(32, 32, 16, batch=1, seq=300, **few_heads),
        "broad": slot_dims(512, 512, 64, batch=1, seq=70, **few_heads),
    }


def read_slots(queries: Tensor, slots: Tensor, scale: float) -> Tensor:
    """What [..., queries, key_dim] read from [..., slots, key_dim + value_dim]."""
    keys, values = slots.tensor_split([queries.shape[-1]], -1)
    return (queries @ keys.mT * scale).softmax(-1) @ values
