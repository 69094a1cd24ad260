"""Joins the survey, the assets and the charting library into one HTML file."""

import argparse
import base64
import gzip
import hashlib
import json
import logging
from importlib import resources
from string import Template
from typing import Any

from popcorn import KERNELS
from popcorn.bench.explorer.survey import survey
from popcorn.bench.lookup import split_names, unknown
from popcorn.bench.terminal import CommandError, Exit, say
from popcorn.evidence.files import write_atomically
from popcorn.evidence.garbage import collection_paused
from popcorn.evidence.store import all_stores

_log = logging.getLogger(__name__)
_SCRIPTS = ("dom", "model", "search", "charts", "regions", "coverage", "runs", "views", "place", "app")
_LICENCES = ("chart.js-LICENSE.md", "kurkle-color-LICENSE.md")


# The survey is many small objects, which would set off collections of all that torch has allocated.
@collection_paused()
def run(args: argparse.Namespace) -> Exit:
    if args.out.exists() and not args.out.is_file():
        raise CommandError(f"--out {args.out}: expected a file, like explorer.html")
    stores = all_stores()
    known = sorted({*KERNELS, *(op for store in stores for op in store.ops())})
    for name in split_names(args.ops):
        if name not in known:
            raise unknown("op", name, known)
    data = survey(split_names(args.ops) or known, stores)
    page = render(data).encode()
    try:
        write_atomically(args.out.resolve(), page)
    except OSError as error:
        raise CommandError(f"cannot write {args.out}: {error.strerror}", Exit.CANNOT_RUN) from error
    for problem in data["warnings"]:
        _log.warning(f"{problem}")
    say(f"Wrote {args.out}: {len(data['ops'])} ops, {len(page) / 1e6:.2f} MB.")
    return Exit.OK


def render(data: dict[str, Any]) -> str:
    """The data goes in as gzip and base64: it is small, and nothing in it can be read as markup."""
    packed = gzip.compress(json.dumps(data, separators=(",", ":"), allow_nan=False).encode(), 6, mtime=0)
    library, style = _read("vendor/chart.umd.min.js"), _read("assets/style.css")
    script = "\n".join(_read(f"assets/{name}.js") for name in _SCRIPTS)
    allowed = f"img-src data:; style-src {_hash(style)}; script-src {_hash(library)} {_hash(script)}"
    return Template(_read("assets/page.html")).substitute(
        policy=f"default-src 'none'; {allowed}",
        licences="\n".join(_read(f"vendor/{name}") for name in _LICENCES),
        style=style,
        library=library,
        script=script,
        data=base64.b64encode(packed).decode(),
    )


def _read(name: str) -> str:
    return resources.files("popcorn.bench.explorer").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
