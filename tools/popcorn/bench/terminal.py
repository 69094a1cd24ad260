"""Exit codes and output that every command shares."""

import contextlib
import enum
import logging
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from popcorn.declare.messages import shortened
from popcorn.errors import PopcornError

_PIPED_WIDTH = 240
_WIDEST_LINE = 120


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    CANNOT_RUN = 3
    STALE = 4
    INTERRUPTED = 130


class CommandError(PopcornError):
    def __init__(self, message: str, code: Exit = Exit.USAGE) -> None:
        super().__init__(message)
        self.code = code


def console(stderr: bool = False) -> Console:
    """Names and reasons come from users' code, so nothing is read as markup."""
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _PIPED_WIDTH
    return made


def printable(text: str) -> str:
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)


def brief(error: object) -> str:
    """An error may quote anything that was typed."""
    return shortened("\n".join(shortened(line, 600) for line in str(error).split("\n")), 4000)


def say(message: str, stderr: bool = False) -> None:
    console(stderr).print(printable(message), soft_wrap=True)


def one_line(start: str, text: str) -> str:
    """`text` loses its last words where it would wrap."""
    room = min(console().width, _WIDEST_LINE) - len(start)
    return (start + textwrap.shorten(text, max(room, 20), placeholder=" ...")).rstrip()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        say(label + record.getMessage(), stderr=True)


@contextlib.contextmanager
def showing_logs() -> Iterator[None]:
    """A command shows Popcorn's notes once, however a module given to `--import` has set logging up."""
    logger, handler = logging.getLogger("popcorn"), _Stderr()
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)


def show_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=Text(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(printable(str(cell))) for cell in row))
    table.min_width = len(title)
    console().print(table)


def duration(microseconds: float) -> str:
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
