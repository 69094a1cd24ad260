"""Wording for messages about what a user wrote, which stay short whatever that was."""

from collections.abc import Iterable

_MOST_LISTED = 16


def shortened(text: str, most: int = 80) -> str:
    """Both ends are kept, since a message ends with its remedy."""
    return text if len(text) <= most else f"{text[: most // 2]}[...{len(text):,} characters...]{text[-(most // 2) :]}"


def nearest(name: object, known: Iterable[str]) -> str | None:
    import difflib

    close = difflib.get_close_matches(shortened(str(name)).lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else None


def unknown_name(what: str, name: object, known: Iterable[str], hint: str = "") -> str:
    """Offers the nearest name, or else the choice and the `hint`."""
    names = list(known)
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    choice = f"choose from {', '.join(names[:_MOST_LISTED]) or 'none'}{rest}{hint}"
    return f"unknown {what} {shortened(repr(name))}: {nearest(name, names) or choice}"
