"""How good the choice is at sizes between the measured ones. Needs a GPU."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_choice_between_measured_sizes(benchmark, target):
    command = [sys.executable, Path(__file__).with_name("between_sizes.py")]
    result = benchmark.pedantic(lambda: subprocess.run(command, stdout=subprocess.PIPE, check=True), rounds=1)
    calls = [json.loads(line) for line in result.stdout.splitlines()]
    assert any(call["chosen"] != "torch" for call in calls)
    for measure in ("cost", "wall"):
        chosen = [(call[measure][call["chosen"]], call[measure]) for call in calls]
        to_best = statistics.geometric_mean(mine / min(all.values()) for mine, all in chosen)
        to_reference = [mine / all["torch"] for mine, all in chosen]
        target(f"{measure} over the best admitted, geometric mean", to_best, 1.05)
        target(f"{measure} over the reference, at worst", max(to_reference), 1.1)
