"""How an op's non-tensor arguments bear on evidence."""

import sys
from dataclasses import dataclass
from typing import Any

LARGEST = sys.float_info.max


@dataclass(frozen=True)
class Free:
    """A number that kernels take at run time. One pass covers every value, so the judge also tries `probe`."""

    probe: float
    low: float = -LARGEST
    high: float = LARGEST


@dataclass(frozen=True)
class Switch:
    """A number that turns a feature on unless it is `off`. On and off need evidence apart."""

    off: float | None
    on: float
    probe: float
    low: float = -LARGEST
    high: float = LARGEST


@dataclass(frozen=True)
class Defaulted(Switch):
    """A `Free` number for which `off` stands for a value that the op works out. One pass covers both."""


@dataclass(frozen=True)
class Random(Switch):
    """A number that makes the result random unless it is `off`. That cannot be judged, so only the reference runs."""


@dataclass(frozen=True)
class Choice:
    """Each value needs its own evidence. The check cases cover `values`; if `closed`, no other is legal."""

    values: tuple[Any, ...]
    closed: bool = False


Role = Free | Switch | Choice


def expectation(role: Free | Switch, integer: bool) -> str:
    text = "an integer" if integer else "a finite number"
    if role.low == sys.float_info.min:
        text += " above 0"
    elif role.low > -LARGEST:
        text += f" from {role.low:g}"
    if role.high < LARGEST:
        text += f" up to {role.high:g}"
    return f"None or {text}" if isinstance(role, Switch) and role.off is None else text
