"""Shows attempts, as tables or as JSON."""

import argparse
import dataclasses
import json
from typing import Any

from popcorn import KERNELS
from popcorn.bench.lookup import split_names, unknown
from popcorn.bench.loop.history import EXIT_CODES, Attempt, History, basis_of, root
from popcorn.bench.terminal import Exit, duration, say, show_table


def print_json(value: object) -> None:
    print(json.dumps(value, indent=1))


def described(history: History, attempt: Attempt) -> dict[str, Any]:
    log = history.log(attempt)
    paths = {"saved": str(history.saved(attempt)), "log": str(log) if log.exists() and log.stat().st_size else None}
    return dataclasses.asdict(attempt) | paths | {"exit_code": EXIT_CODES[attempt.outcome]}


def verdict(history: History, attempt: Attempt) -> dict[str, Any]:
    best = history.best(attempt.basis)
    return described(history, attempt) | {"best": best.number if best else None}


def show_attempt(history: History, attempt: Attempt, as_json: bool) -> None:
    fields = verdict(history, attempt)
    if as_json:
        print_json(fields)
        return
    if attempt.cases:
        title = f"{attempt.op} on {attempt.device}: {attempt.passed} cases passed"
        title += f", {attempt.left_out} left out" if attempt.left_out else ""
        show_table(title, ["case", "incumbent", "its time", "candidate", "speed-up"], map(_row, attempt.cases))
    say(f"Attempt {attempt.number}, {attempt.outcome}: {attempt.reason}")
    say(f"Saved as {fields['saved']}" + (f"\nIts output is in {fields['log']}" if fields["log"] else ""))
    if attempt.outcome == "kept":
        say(f"Dispatch has its records, for any program that registers this code as {attempt.name!r}.")
    else:
        say(f"Attempt {fields['best']} stands." if fields["best"] else "What dispatch runs stands.")


def _row(case: dict[str, Any]) -> list[str]:
    theirs, ours = case["incumbent_us"], case["candidate_us"]
    return [case["case"], case["incumbent"], duration(theirs), duration(ours), f"{theirs / ours:.2f}x"]


def status(args: argparse.Namespace) -> Exit:
    histories = [History(folder) for folder in sorted(root().glob("*/*")) if folder.is_dir()]
    tried, names = {history.folder.parent.name for history in histories}, split_names(args.ops)
    for name in names:
        if name not in tried and name not in KERNELS:
            raise unknown("op", name, sorted({*tried, *KERNELS}))
    summaries = [summary(history) for history in histories if not names or history.folder.parent.name in names]
    summaries = [each for each in summaries if each["attempts"]]
    if args.json:
        print_json(summaries)
        return Exit.OK
    for each in summaries:
        show_summary(each)
    if not summaries:
        say("No attempts yet: `popcorn loop try OP --impl FILE` makes one.")
    return Exit.OK


def summary(history: History) -> dict[str, Any]:
    op, attempts = history.folder.parent.name, history.attempts()
    best = history.best(basis_of(KERNELS[op]) if op in KERNELS else None)
    return {
        "op": op,
        "device": attempts[-1].device if attempts else None,
        "folder": str(history.folder),
        "best": best.number if best else None,
        "attempts": [described(history, attempt) for attempt in attempts],
    }


def show_summary(found: dict[str, Any]) -> None:
    columns = ["number", "started", "outcome", "reason"]
    show_table(f"{found['op']} on {found['device']}", columns, ([a[c] for c in columns] for a in found["attempts"]))
    saved = next((each["saved"] for each in found["attempts"] if each["number"] == found["best"]), None)
    say(f"The best is attempt {found['best']}: {saved}" if saved else "No attempt stands: dispatch's choice does.")
    say(f"Every attempt is saved in {found['folder']}")
