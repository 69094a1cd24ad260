"""Takes out of a record what could tell who measured it, and where."""

import contextlib
import getpass
import json
import re
import socket
from dataclasses import replace

from popcorn.evidence.record import REFERENCE, Record
from popcorn.implementations.backends import own_manifests
from popcorn.implementations.catalog import built_in_modules

# A `fail` is in the judge's own words. Other reasons go on to quote an exception, or a worker's last line.
_BEFORE_A_QUOTE = re.compile(r"(the reference raises )?\w+|the worker ended with .*")
_PATH = re.compile(r"[/\\]")
_TELLING_WORD = re.compile(r"\S*(?:[/\\@]|\d+\.\d+\.\d+\.\d+)\S*")


class Censor:
    def __init__(self) -> None:
        host = socket.gethostname()
        names = {host, host.partition(".")[0]}
        with contextlib.suppress(KeyError, OSError):
            names.add(getpass.getuser())
        choices = "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"
        self._names = re.compile(rf"(?<![a-z0-9])(?:{choices})(?![a-z0-9])", re.IGNORECASE)

    def cleaned(self, record: Record) -> Record | None:
        """None if a name or a path is part of what was measured, and so cannot be taken out."""
        chosen = [json.dumps(value, default=repr, ensure_ascii=False) for value in record.case.options.values()]
        place = record.environment
        chosen += [version.partition("+")[2] for version in (record.library, place.torch, place.triton)]
        if record.op not in built_in_modules():
            chosen.append(record.op)
        if record.impl.partition(":")[0] not in (REFERENCE, *own_manifests()):
            chosen.append(record.impl)
        if any(_PATH.search(text) or self._names.search(text) for text in chosen):
            return None
        return replace(record, reason=self._reason(record))

    def _reason(self, record: Record) -> str:
        """A quoted message is dropped whole: it may name the machine that measured, which is unknown here."""
        parts = record.reason.split(": ")
        if record.status != "fail":
            last = next((place for place, part in enumerate(parts[:2]) if _BEFORE_A_QUOTE.fullmatch(part)), 0)
            parts = parts[: last + 1]
        return self._names.sub("[name]", _TELLING_WORD.sub("[hidden]", ": ".join(parts)))
