"""Turns the results of `whole_model.py` into Markdown tables and a chart.

    python tests/benchmarks/model_report.py workloads.json architectures.json --chart docs/whole-model.svg

Of several files from one card, the last that has a workload gives all of that workload's figures.
"""

import argparse
import json
import math
from pathlib import Path

NAMES = {
    "stock": "stock",
    "liger": "Liger",
    "liger-fla": "Liger + FLA",
    "by-hand": "by hand",
    "unsloth": "Unsloth",
    "popcorn": "Popcorn",
}
# They round otherwise, so they have a table of their own.
IN_FLOAT8 = {"torchao": "torchao", "popcorn-float8": "Popcorn in float8"}
EVERY_NAME = NAMES | IN_FLOAT8
COLOURS = {
    "stock": "#c4c8cc",
    "liger": "#7d848b",
    "liger-fla": "#8a6fb0",
    "by-hand": "#4a78a8",
    "unsloth": "#4f9d7a",
    "popcorn": "#e8a317",
}
# A loss may differ from stock's by a little, and by a share of how far stock's has moved: rounding grows with training.
LOSS_SLACK = 0.01
LOSS_SHARE = 0.02
# In float8 it may also differ by this share of stock's loss itself.
FLOAT8_LOSS_SHARE = 0.01
# Unless stock's loss moves this far, wrong gradients could pass.
LEAST_MOVEMENT = 0.1
FLOAT8_TARGETS = {"liger": 1.35, "torchao": 1.1}


def rate(rounds, span="later"):
    """Real tokens a second, by wall time."""
    return sum(each[span]["tokens"] for each in rounds) / sum(each[span]["seconds"] for each in rounds)


def peak(rounds):
    return max(each["peak_gib"] or 0 for each in rounds)


def failure(rounds):
    return next((each["status"] for each in rounds if each["status"] != "ok"), None)


def finished(results):
    return {name: results[name] for name in EVERY_NAME if name in results and not failure(results[name])}


def loss_gap(losses, stock, float8=False):
    """The largest distance from stock's loss at any step, as a share of what is allowed at that step."""
    moved, shares = 0, []
    for found, expected in zip(losses, stock, strict=True):
        moved = max(moved, abs(expected - stock[0]))
        allowed = LOSS_SLACK + LOSS_SHARE * moved + float8 * FLOAT8_LOSS_SHARE * expected
        shares.append(abs(found - expected) / allowed)
    return max(shares) if all(map(math.isfinite, shares)) else math.inf


def loss_check(results, name):
    """Why this variant's speed does not count, if it does not; and its `loss_gap`."""
    if "stock" not in finished(results):
        return "loss unchecked", None
    stock = results["stock"][0]["losses"]
    gap = max(loss_gap(each["losses"], stock, name in IN_FLOAT8) for each in results[name])
    if gap > 1:
        return "loss differs", gap
    return None if max(abs(loss - stock[0]) for loss in stock) >= LEAST_MOVEMENT else "loss barely moved", gap


def counted(results):
    return {name: rounds for name, rounds in finished(results).items() if not loss_check(results, name)[0]}


def against_strongest(results, span):
    valid = counted(results)
    if "popcorn" not in valid:
        return ""
    best = max(valid.keys() - {"popcorn", *IN_FLOAT8}, key=lambda name: rate(valid[name], span))
    return f"{rate(valid['popcorn'], span) / rate(valid[best], span):.2f}× {NAMES[best]}"


def _table(headers, rows):
    lines = [f"| {' | '.join(row)} |" for row in [headers, *rows]]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]]) if rows else ""


def _speed_cell(results, name, span):
    if name not in results:
        return ""
    if why := failure(results[name]):
        return why
    memory = f" ({peak(results[name]):.1f})" if span == "later" and peak(results[name]) else ""
    why, _ = loss_check(results, name)
    return f"{rate(results[name], span):,.0f}{memory}" + (f", {why} ✗" if why else "")


def _speeds(workloads, span):
    rows = [
        [workload, *(_speed_cell(results, name, span) for name in NAMES), against_strongest(results, span)]
        for workload, results in workloads.items()
    ]
    return _table(["Workload", *NAMES.values(), "Popcorn over the strongest"], rows)


def _against_target(results, rival):
    """It must be that much faster, in less memory."""
    valid = counted(results)
    if not {"popcorn-float8", rival} <= valid.keys():
        return ""
    ours, theirs = valid["popcorn-float8"], valid[rival]
    speed, larger = rate(ours) / rate(theirs), 0 < peak(theirs) <= peak(ours)
    return f"{speed:.2f}×" + " ✗" * (speed < FLOAT8_TARGETS[rival]) + ", in more memory ✗" * larger


def _float8(workloads):
    names = ("liger", "popcorn", *IN_FLOAT8)
    rows = [
        [
            workload,
            *(_speed_cell(results, name, "later") for name in names),
            *(_against_target(results, rival) for rival in FLOAT8_TARGETS),
        ]
        for workload, results in workloads.items()
        if results.keys() & IN_FLOAT8
    ]
    targets = [f"over {EVERY_NAME[rival]}, for {target}×" for rival, target in FLOAT8_TARGETS.items()]
    return _table(["Workload", *map(EVERY_NAME.get, names), *targets], rows)


def _details(workloads):
    rows = []
    for workload, results in workloads.items():
        for at, (name, (first, *_)) in enumerate(finished(results).items()):
            gap = loss_check(results, name)[1]
            losses = f"{first['losses'][0]:.3f} to {first['losses'][-1]:.3f}"
            check = "" if name == "stock" or gap is None else f"{gap:.2f}" + " ✗" * (gap > 1)
            gpu = [""] * 5
            if "gpu_ms" in first:
                gpu = [*(f"{ms:.0f}" for ms in first["gpu_ms"].values()), f"{first['launches']:,}"]
            seconds = f"{first['first_step']['seconds']:.1f}"
            rows.append(["" if at else workload, EVERY_NAME[name], *gpu, seconds, losses, check])
    headers = ["Attention", "Matrix products", "Optimiser", "The rest", "Launches", "First step, s", "Loss", "Loss gap"]
    return _table(["Workload", "Variant", *headers], rows)


def _choices(workloads):
    rows = []
    for workload, results in workloads.items():
        ops, runs = {}, (results.get(name, [{}])[0] for name in ("popcorn-float8", "popcorn"))
        for op, counts in sorted({op: each for run in runs for op, each in run.get("choices", {}).items()}.items()):
            shares = [f"`{name}` {count / sum(counts.values()):.0%}" for name, count in counts.items()]
            ops.setdefault(", ".join(shares).removesuffix(" 100%"), []).append(f"`{op}`")
        if ops:
            rows.append([workload, "; ".join(f"{ran}: {', '.join(names)}" for ran, names in ops.items())])
    return _table(["Workload", "Backend: ops"], rows)


def tables(run):
    workloads = {name: each["results"] for name, each in run["workloads"].items()}
    varying = {name: workloads[name] for name, each in run["workloads"].items() if each["layout"] != "full"}
    shapes = [
        [name, each["about"], f"{each['steps']} + {each['steps'] * each['passes']}"]
        for name, each in run["workloads"].items()
    ]
    libraries = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    details = (
        "GPU time in one more step, in ms. The first step follows a warm-up on two layers, which compiles its kernels. "
        f"At each step a loss may differ from stock's by {LOSS_SLACK}, plus {LOSS_SHARE:.0%} of how far stock's has "
        "moved; the loss gap is the largest share of that allowance used."
    )
    in_float8 = (
        "With the layers' products in float8, real tokens/s (peak GiB). "
        f"Their loss may differ from stock's by a further {FLOAT8_LOSS_SHARE:.0%} of it."
    )
    sections = {
        f"`{run['command']}` on one {run['card']}, with {libraries}.": _table(
            ["Workload", "Shape and batch", "Steps: first pass + later"], shapes
        ),
        "Real tokens/s on lengths seen before (peak GiB):": _speeds(workloads, "later"),
        "Real tokens/s in the first pass, where each batch has new lengths:": _speeds(varying, "first_pass"),
        in_float8: _float8(workloads),
        details: _details(workloads),
        "What Popcorn's dispatch chose, by share of calls; `torch` is the reference:": _choices(workloads),
    }
    return "\n\n".join(f"{caption}\n\n{table}" for caption, table in sections.items() if table)


def chart(run, path):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    bars = sum(len(each["results"]) + 1 for each in run["workloads"].values())
    figure = Figure((9, 1 + 0.15 * bars), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    row, ticks = 0, {}
    for workload, each in run["workloads"].items():
        results, top = each["results"], row
        valid = counted(results)
        for name in (name for name in NAMES if name in results):
            if name in valid:
                ratio = rate(valid[name]) / rate(valid["stock"])
                for axes, value, style in ((speed, ratio, "{:.2f}×"), (memory, peak(valid[name]), "{:.1f}")):
                    axes.bar_label(axes.barh(row, value, 0.9, color=COLOURS[name]), fmt=style, padding=3, size=8)
            else:
                why = failure(results[name]) or loss_check(results, name)[0]
                speed.annotate(
                    f"{NAMES[name]}: {why}", (0, row), (3, 0), textcoords="offset points", va="center", size=8
                )
            row += 1
        ticks[(top + row - 1) / 2] = workload
        row += 0.8
    for axes, title in ((speed, "real tokens a second of wall time, over stock's"), (memory, "peak memory, GiB")):
        axes.set(xticks=[], xmargin=0.12, ylim=(row - 1, -0.8))
        axes.set_title(title, loc="left", size=10)
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    speed.set_yticks(list(ticks), list(ticks.values()))
    shown = {name for each in run["workloads"].values() for name in each["results"]}
    keys = [Patch(color=COLOURS[name], label=label) for name, label in NAMES.items() if name in shown]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.suptitle(f"Training in bf16 on one {run['card']}")
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "popcorn", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def joined(runs):
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    if any(run["card"] != runs[0]["card"] or not run["versions"].items() <= versions.items() for run in runs):
        raise ValueError("the files differ in their card or their libraries' versions")
    workloads = {name: each for run in runs for name, each in run["workloads"].items() if each["results"]}
    return runs[0] | {
        "command": "; ".join(run["command"] for run in runs),
        "versions": versions,
        "workloads": workloads,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    args = parser.parse_args()
    try:
        run = joined([json.loads(file.read_text()) for file in args.files])
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot use these as results of whole_model.py: {type(error).__name__}: {error}")
    print(tables(run))
    if args.chart:
        chart(run, args.chart)


if __name__ == "__main__":
    main()
