"""Prints the matrix, or keeps docs/support.md and the README's counts in step with it."""

import argparse
import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

from popcorn import KERNELS
from popcorn.bench.support.matrix import STATES, Matrix, build
from popcorn.bench.terminal import CommandError, Exit, say, show_table
from popcorn.evidence.files import write_atomically
from popcorn.evidence.store import shipped_store
from popcorn.implementations.catalog import built_in_modules

_log = logging.getLogger(__name__)
Table = tuple[list[str], list[list[str]]]

START, END = b"<!-- counts -->", b"<!-- /counts -->"
NO_ADAPTER = "-"
_KEY = """\
*pass*: a check with every hazard passed, forward and backward, and dispatch admits its case. *fail*: it admits none.
*unmeasured*: there is an adapter but no fresh verdict.
(2/90) counts [failed cases](known-issues.md), which dispatch avoids."""


def run(args: argparse.Namespace) -> Exit:
    if (store := shipped_store()) is None:
        raise CommandError("no shipped evidence: not in this build, or POPCORN_SKIP_REPORTS is set", Exit.CANNOT_RUN)
    matrix = build([KERNELS[name] for name in built_in_modules()], store)
    if store.problems:
        raise CommandError("\n  ".join(["the shipped evidence cannot be read:", *store.problems]), Exit.FAILED)
    if (checkout := args.write or args.check) is None:
        show_table("Support", *_by_op(matrix))
        show_table("Backends", *_by_backend(matrix))
        say(_summary(matrix))
        return Exit.OK
    expected = {checkout / "README.md": _readme(checkout / "README.md", matrix)}
    expected[checkout / "docs" / "support.md"] = _page(matrix).encode()
    outdated = [path for path, content in expected.items() if not path.is_file() or path.read_bytes() != content]
    for path in outdated:
        if args.write:
            write_atomically(path.resolve(), expected[path])
            say(f"Wrote {path}")
        else:
            remedy = f"popcorn matrix --write {shlex.quote(str(checkout))}"
            _log.error(f"{path} does not match the records: run `{remedy}`")
    if not outdated:
        say("The support matrix and the README's counts are current.")
    return Exit.FAILED if outdated and args.check else Exit.OK


def _readme(path: Path, matrix: Matrix) -> bytes:
    if not path.is_file():
        raise CommandError(f"{path.parent} has no README.md: name a checkout of Popcorn")
    content = path.read_bytes()
    if (content.count(START), content.count(END)) != (1, 1) or content.find(END) < content.find(START):
        raise CommandError(f"{path} needs one {START.decode()}, and after it one {END.decode()}")
    return content.partition(START)[0] + START + f"\n{_counts(matrix)}\n".encode() + END + content.partition(END)[2]


def _page(matrix: Matrix) -> str:
    parts = [
        "# Support",
        "`popcorn matrix --write .` generates this page from the fresh shipped GPU records. "
        "`popcorn matrix` prints it by op.",
        _KEY,
        _markdown(_by_state(matrix)),
    ]
    return "\n\n".join(parts) + "\n"


def _counts(matrix: Matrix) -> str:
    return f"{_summary(matrix)}\n\n{_markdown(_by_backend(matrix))}"


def _summary(matrix: Matrix) -> str:
    counted = [matrix.counted(op) for op in matrix.rows]
    trained = sum(any(cell.backward_in_bf16 for cell in cells.values()) for cells in counted)
    compiled = sum(any(cell.backward_in_bf16 for cell in row.values()) for row in matrix.rows.values()) - trained
    more = f" Inductor adds that for {compiled} more." if compiled else ""
    measured = f"The records are from: {', '.join(matrix.devices)}." if matrix.devices else "No GPU record is fresh."
    return (
        f"Of {len(counted)} ops, {sum(map(bool, counted))} have a passing GPU record from something other than the "
        f"reference, and {trained} of those forward and backward in bf16.{more}\n{measured}"
    )


def _by_backend(matrix: Matrix) -> Table:
    rows = []
    for backend in matrix.backends:
        passes = str(sum(backend in matrix.counted(op) for op in matrix.rows))
        if backend in matrix.never_run:
            passes += " (never run on a GPU)"
        elif backend in matrix.generic:
            passes += " (counted only where no other kernel passes)"
        rows.append([backend, str(sum(backend in row for row in matrix.rows.values())), passes])
    return ["Backend", "Ops with an adapter", "Ops with a pass"], rows


def _by_state(matrix: Matrix) -> Table:
    rows = []
    for backend in matrix.backends:
        ops: dict[str, list[str]] = {state: [] for state in STATES}
        for op, row in matrix.rows.items():
            if cell := row.get(backend):
                ops[cell.state].append(f"{op} ({cell.failed}/{cell.tried})" if cell.failed else op)
        rows += [[_label(matrix, backend), state, ", ".join(names)] for state, names in ops.items() if names]
    return ["Backend", "State", "Ops"], rows


def _label(matrix: Matrix, backend: str) -> str:
    return f"{backend} (never run)" if backend in matrix.never_run else backend


def _by_op(matrix: Matrix) -> Table:
    headers = [_label(matrix, name) for name in matrix.backends]
    rows = [[op, *(str(row.get(name, NO_ADAPTER)) for name in matrix.backends)] for op, row in matrix.rows.items()]
    return ["Op", *headers], rows


def _markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    headers, rows = table
    return "\n".join([line(headers), "|---" * len(headers) + "|", *map(line, rows)])
