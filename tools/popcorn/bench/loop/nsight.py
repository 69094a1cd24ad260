"""Nsight Compute's command line, and its report."""

import csv
import shutil
from pathlib import Path
from typing import NamedTuple

# In the order of the fields of `Launch`.
_METRICS = (
    "gpu__time_duration.sum",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "launch__registers_per_thread",
)


class Launch(NamedTuple):
    """A figure is None where the GPU does not offer it."""

    kernel: str
    grid: str
    block: str
    time_ns: float | None
    memory_percent: float | None
    compute_percent: float | None
    occupancy_percent: float | None
    registers: float | None


def launcher(report: Path) -> list[str] | None:
    """What goes before a program's command to profile it between cudaProfilerStart and cudaProfilerStop."""
    if (program := shutil.which("ncu")) is None:
        return None
    # By default it locks the GPU's clocks, which would stay locked if it were killed.
    collecting = ["--profile-from-start", "off", "--clock-control", "none", "--metrics", ",".join(_METRICS)]
    return [program, *collecting, "--csv", "--page", "raw", "--print-units", "base", "--log-file", str(report)]


def messages(report: str) -> list[str]:
    return [line for line in report.splitlines() if line.startswith(("==ERROR==", "==WARNING=="))]


def launches(report: str) -> list[Launch]:
    """The tool's own messages share the file, and the row under the header holds units."""
    rows = csv.DictReader(line for line in report.splitlines() if line.startswith('"'))
    return [
        Launch(row["Kernel Name"], row.get("Grid Size", ""), row.get("Block Size", ""), *_figures(row))
        for row in rows
        if row.get("Kernel Name")
    ]


def _figures(row: dict[str, str]) -> list[float | None]:
    texts = [(row.get(metric) or "").replace(",", "") for metric in _METRICS]
    return [float(text) if text.replace(".", "", 1).isdecimal() else None for text in texts]
