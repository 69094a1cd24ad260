"""Lets one probe serve all the modules that are alike, for the length of one `patch`."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from popcorn.hf.replica import likeness

_Answer = TypeVar("_Answer")
# By rule and likeness the answer, and by module its likeness.
_known: ContextVar[tuple[dict[Any, Any], dict[Any, str]]] = ContextVar("popcorn.answers")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    token = _known.set(({}, {}))
    try:
        yield
    finally:
        _known.reset(token)


def ask(rule: Callable[[Any], _Answer], module: Any) -> _Answer:
    answers, likenesses = _known.get(({}, {}))
    if (key := (rule, likenesses.get(module) or likeness(module, likenesses))) not in answers:
        answers[key] = rule(module)
    answer: _Answer = answers[key]
    return answer
