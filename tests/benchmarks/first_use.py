"""Trains as on a GPU that Popcorn ships no records for, by giving the shipped ones another architecture's name.

    python tests/benchmarks/first_use.py --out results/first_use.json

Each workload runs in four processes, one at a time: as usual and as elsewhere, each with empty caches and then again.
"""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import argparse
import itertools
import shlex
import sys
import tempfile
from pathlib import Path

import torch
from model_jobs import CACHES, Child
from model_report import loss_gap, rate
from model_training import train
from model_variants import Popcorn
from model_workloads import WORKLOADS
from whole_model import find_device, import_once, save, versions


def as_elsewhere():
    from popcorn.evidence.store import Store

    def entries(store, op, read=Store.entries):
        found = read(store, op)
        moved = (each._replace(environment=each.environment._replace(arch="sm_00")) for each in found)
        return list(moved) if store.origin == "shipped" else found

    Store.entries = entries


def measure(connection, workload, elsewhere, device, caches):
    os.environ.update({name: f"{caches}/{name}" for name in CACHES})
    if elsewhere:
        as_elsewhere()
    train(Popcorn(workload), device, lambda **found: connection.send(found), False)


def summary(results):
    """Against the usual process with caches as warm."""
    if failed := [f"{name}: {each['error']}" for name, each in results.items() if "error" in each]:
        return "\n".join(failed)
    lines = []
    for turn in ("first", "second"):
        usual, found = results[f"usual, {turn}"], results[f"elsewhere, {turn}"]
        delay = found["first_step"]["seconds"] - usual["first_step"]["seconds"]
        agreement = "agree" if loss_gap(found["losses"], usual["losses"]) <= 1 else "DIFFER"
        speed = rate([found]) / rate([usual])
        lines.append(f"{turn} process: first step {delay:+.1f} s, then {speed:.1%} of the speed; losses {agreement}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="one JSON file, written again after each process")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["sft", "dense"])
    parser.add_argument("--timeout", type=float, default=200, help="seconds for a process")
    parser.add_argument("--tiny", action="store_true", help="toy shapes on the CPU, to try the script")
    args = parser.parse_args()
    workloads = {name: WORKLOADS[name].tiny() if args.tiny else WORKLOADS[name] for name in args.workloads}
    device = torch.device("cpu" if args.tiny else "cuda:0")
    import_once(workloads.values())
    start_method, found = find_device(device, args.timeout)
    run = found | {"versions": versions(), "command": shlex.join(["python", *sys.argv]), "workloads": {}}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name, workload in workloads.items():
        results = run["workloads"][name] = {}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            for place, turn in itertools.product(("elsewhere", "usual"), ("first", "second")):
                child = Child(start_method, measure, workload, place == "elsewhere", device, f"{caches}/{place}")
                child.wait(args.timeout)
                child.stop()
                results[f"{place}, {turn}"] = child.result
                save(run, args.out)
        print(f"{name}\n{summary(results)}", flush=True)
    return int(any("error" in each for results in run["workloads"].values() for each in results.values()))


if __name__ == "__main__":
    sys.exit(main())
