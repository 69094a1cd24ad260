"""Keeps the records and frozen files of release 0.1.0 good where the code is the same.

For Popcorn's own code, `tools/released_fingerprints.py` wrote a table. For other code, the release's own walks are
kept here. Nothing in them may change.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from popcorn.declare.spec import OpSpec
from popcorn.evidence.fingerprints.live import LiveFingerprint

TABLE = Path(__file__).with_name("table.json")
ANY_OP = "*"


@functools.cache
def _table() -> dict[str, dict[str, str]]:
    return dict(json.loads(TABLE.read_bytes()))


def kept(op: str, impl: str, value: str) -> str:
    """Built-in code that is as it was released keeps the fingerprint that it had then."""
    by_op = _table().get(impl, {})
    today, _, then = by_op.get(op, by_op.get(ANY_OP, "")).partition(" ")
    return then if today == value else value


def wrote(stored: str) -> bool:
    return len(stored) == 16


class Former(NamedTuple):
    """A walk that was `blind` to a part of the code proves nothing. One that went through Popcorn's own code, which
    has changed since, may not be `repeatable`.
    """

    value: str = ""
    blind: bool = False
    repeatable: bool = True

    def proves(self, stored: str) -> bool:
        return stored == self.value and not self.blind

    def allows(self, stored: str) -> bool:
        return stored == self.value or not self.repeatable


def of_objects(today: LiveFingerprint, *roots: object) -> Callable[[], Former]:
    from popcorn.evidence.fingerprints.released import live

    try:
        walk = live.LiveFingerprint(*roots)
    except Exception:
        return Former

    def former() -> Former:
        value, reached = walk.value, today.reached()
        # Today's walk puts the plain values that this one could not see in lists of its own.
        missed = any(id(each) not in walk.seen and type(each) is not tuple for each in reached)
        return Former(value, missed or any(map(seen_in_part, reached)), not walk.met_popcorn)

    def seen_in_part(value: object) -> bool:
        if isinstance(value, set | frozenset):
            return not all(isinstance(each, live.PLAIN) for each in value)
        if isinstance(value, type):
            # Only an instance showed it a dataclass's fields.
            return dataclasses.is_dataclass(value) and not any(isinstance(each, value) for each in today.reached())
        return isinstance(value, torch.Tensor) and value.numel() > live.SMALL_TENSOR

    return former


def of_declaration(today: LiveFingerprint, spec: OpSpec) -> Callable[[], Former]:
    judged_by: Any = ([param.domain for param in spec.tensors], [option.role for option in spec.options])
    return of_objects(today, spec.reference, judged_by, spec.hard_values, spec.follows_autocast, spec.slack)


def of_adapter(entry: str, plug_in: str, blind: bool) -> Former:
    from popcorn.evidence.fingerprints.released.static import adapter_fingerprint

    value, met_popcorn = adapter_fingerprint(entry, plug_in)
    return Former(value, blind, not met_popcorn)
