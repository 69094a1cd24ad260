"""The table and the chart of `model_modes.py`."""

import contextlib

from model_training import WORK, by_work


def _ratio(results, one, other, figure):
    return results[one][figure] / results[other][figure]


def _drift(results, name):
    """The loss's largest distance from the unpatched model's, as a share of that."""
    pairs = zip(results[name]["losses"], results["unpatched"]["losses"], strict=True)
    return max(abs(found - expected) / expected for found, expected in pairs)


def _decoding(results):
    return {int(batch): times["unpatched"] / times["popcorn"] for batch, times in results["decode"].items()}


# What, how to compute it, whether more is better, and the target.
TARGETS = [
    ("eager tokens/s over Liger's", lambda r: _ratio(r, "popcorn", "liger", "tokens_per_s"), True, 1.15),
    ("eager peak memory over Liger's", lambda r: _ratio(r, "popcorn", "liger", "peak_gib"), False, 1),
    ("compiled tokens/s over eager", lambda r: _ratio(r, "popcorn-compiled", "popcorn", "tokens_per_s"), True, 1),
    (
        "compiled tokens/s over unpatched compiled",
        lambda r: _ratio(r, "popcorn-compiled", "unpatched-compiled", "tokens_per_s"),
        True,
        1,
    ),
    (
        "compiled peak memory over unpatched compiled",
        lambda r: _ratio(r, "popcorn-compiled", "unpatched-compiled", "peak_gib"),
        False,
        1,
    ),
    ("decoding speed-up, batch 1", lambda r: _decoding(r)[1], True, 1.15),
    ("decoding speed-up, worst batch", lambda r: min(_decoding(r).values()), True, 1),
    ("loss's largest drift from unpatched, in bf16 roundings", lambda r: _drift(r, "popcorn") / 2**-8, False, 1),
    ("tune from an empty cache, seconds", lambda r: r["tune"]["seconds"], False, 120),
]


def _trained(results):
    return {name: result for name, result in results.items() if "tokens_per_s" in result}


def _by_work(kernel_ms):
    return " | ".join(f"{total:.1f}" for total in by_work(kernel_ms).values())


def table(results):
    headers = ["Variant", "Tokens/s", "Peak GiB", "Last loss", "Loss drift", *(f"{work}, ms" for work in WORK)]
    lines = ["", f"| {' | '.join(headers)} |", "|---" * len(headers) + "|"]
    for name, result in _trained(results).items():
        peak = "" if result["peak_gib"] is None else f"{result['peak_gib']:.1f}"
        figures = f"{result['tokens_per_s']:,.0f} | {peak} | {result['losses'][-1]:.4f}"
        drift = f"{_drift(results, name):.1%}" if "unpatched" in results else ""
        lines.append(f"| {name} | {figures} | {drift} | {_by_work(result['kernel_ms'])} |")
    lines += ["", "| What | Measured | Target |", "|---|---|---|"]
    for what, compute, more, target in TARGETS:
        measured = "not measured"
        # A variant did not run, or a CPU has no peak memory.
        with contextlib.suppress(KeyError, TypeError):
            value = compute(results)
            measured = f"{value:.3f}" + ("" if (value >= target if more else value <= target) else " ✗")
        lines.append(f"| {what} | {measured} | {'at least' if more else 'at most'} {target:g} |")
    return "\n".join(lines) + "\n"


def chart(results, title, path):
    from matplotlib.figure import Figure

    trained = _trained(results)
    figure = Figure((9, 2.6), layout="constrained")
    colours = ["#e8a317" if name.startswith("popcorn") else "#9aa0a6" for name in trained]
    panels = [("tokens_per_s", "training tokens/s", "{:,.0f}"), ("peak_gib", "peak memory, GiB", "{:.1f}")]
    for axes, (key, label, style) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        bars = axes.barh(list(trained), [result[key] or 0 for result in trained.values()], color=colours)
        axes.bar_label(bars, fmt=style, padding=3)
        axes.set(xlabel=label, xticks=[], xmargin=0.2, ylim=(len(trained) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path)
