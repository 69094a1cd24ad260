"""Trains whole models: stock, under Liger's patch, tuned by hand on top of that, and under Popcorn's patch.

    python tests/benchmarks/whole_model.py --out results/workloads.json
    python tests/benchmarks/model_report.py results/workloads.json --chart docs/whole-model.svg

Results are written as they come. A variant that runs out of memory, crashes or hangs is a result too.
With `--model llama` or `--model qwen3` it measures decoding, compiled training and tuning instead: see model_modes.py.
"""

import os

# A process that has asked CUDA itself for its devices cannot fork children that use them.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import argparse
import importlib.util
import json
import platform
import shlex
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path

import torch
import transformers
from model_jobs import Child, describe_device, in_turns
from model_report import rate, tables
from model_variants import VARIANTS
from model_workloads import WORKLOADS, configure

LIBRARIES = ("torch", "triton", "transformers", "accelerate", "peft", "liger-kernel", "flash-linear-attention")
LIBRARIES += ("unsloth", "unsloth-zoo", "torchao")
OPTIONS_OF_MODES = ("--model", "--only", "--batch", "--length")
GIB_TO_WARM_UP = 10


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="one JSON file for the whole run")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="default: all; with --tiny, stock and popcorn")
    parser.add_argument("--steps", type=positive, help="batches in a pass (default: 2 to 6, by workload)")
    parser.add_argument("--passes", type=positive, help="passes after the first (default: 1 to 4, by workload)")
    parser.add_argument("--text", action="store_true", help="new text at each step, not the same random tokens again")
    parser.add_argument("--rounds", type=positive, default=2, help="turns of Liger and Popcorn at `trainer`")
    parser.add_argument("--timeout", type=positive, default=90, help="seconds for a warm-up, and for a turn")
    parser.add_argument("--at-once", type=positive, help="variants that warm up side by side (default: by memory)")
    parser.add_argument("--liger", type=Path, help="a folder that holds Liger's unzipped wheel")
    parser.add_argument(
        "--unsloth", type=Path, help="a folder that holds Unsloth and what it needs; else it is left out"
    )
    parser.add_argument("--fla", type=Path, help="a folder that holds Liger, FLA and its Triton; else it is left out")
    parser.add_argument("--torchao", type=Path, help="a folder that holds torchao; else it is left out")
    parser.add_argument("--tiny", action="store_true", help="toy shapes on the CPU, to try the script")
    args = parser.parse_args()
    args.variants = args.variants or (["stock", "popcorn"] if args.tiny else list(VARIANTS))
    optional = {"unsloth": args.unsloth, "liger-fla": args.fla, "torchao": args.torchao}
    absent = [name for name, folder in optional.items() if not folder]
    args.variants = [name for name in args.variants if name not in absent]
    if args.out.is_dir():
        parser.error(f"--out must name a file, but {args.out} is a folder")
    if args.liger and not (args.liger / "liger_kernel").is_dir():
        parser.error(f"--liger: there is no liger_kernel in {args.liger}")
    if args.torchao and not (args.torchao / "torchao").is_dir():
        parser.error(f"--torchao: there is no torchao in {args.torchao}")
    if {"liger", "by-hand", "torchao"} & {*args.variants} and not (
        args.liger or importlib.util.find_spec("liger_kernel")
    ):
        parser.error("liger-kernel is not installed: pass --liger DIR, or --variants stock popcorn")
    return args


def chosen_workloads(args):
    changes = {name: value for name in ("steps", "passes", "text") if (value := getattr(args, name))}
    chosen = {name: replace(WORKLOADS[name], **changes) for name in args.workloads}
    return {name: workload.tiny() if args.tiny else workload for name, workload in chosen.items()}


def turns(workload, variants, rounds):
    """Each variant with its round. Rivals swap places every round, so that a drift in the card's speed cancels."""
    first = [name for name in ("stock", "liger", "popcorn", *workload.peers) if name in variants]
    order = [(name, 0) for name in first]
    rivals = [name for name in first if name in ("liger", "popcorn")]
    for number in range(1, rounds if workload.trainer else 1):
        order += [(name, number) for name in (rivals[::-1] if number % 2 else rivals)]
    return order


def import_once(workloads):
    """What every child would otherwise import for itself."""
    for workload in workloads:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(configure(workload.config))]
    importlib.import_module("transformers.trainer")


def find_device(device, timeout):
    """How to start children, and what they find. Forking is quicker, but fails if some import has touched CUDA."""
    for start_method in ("fork", "spawn"):
        child = Child(start_method, describe_device, device)
        child.wait(timeout)
        child.stop()
        if "card" in child.result:
            return start_method, child.result
    sys.exit(f"no CUDA GPU can be used; --tiny tries the script on a CPU\n{child.result['error'].splitlines()[-1]}")


def versions(*library_folders):
    path = [*(str(folder) for folder in library_folders if folder), *sys.path]
    found = {name: next(iter(metadata.distributions(name=name, path=path)), None) for name in LIBRARIES}
    return {"python": platform.python_version()} | {name: each.version for name, each in found.items() if each}


def save(run, path):
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(run, indent=1) + "\n")
    draft.replace(path)


def main():
    if any(word.partition("=")[0] in OPTIONS_OF_MODES for word in sys.argv):
        return importlib.import_module("model_modes").main()
    args, started = parse(), time.monotonic()
    workloads, device = chosen_workloads(args), torch.device("cpu" if args.tiny else "cuda:0")
    import_once(workloads.values())
    start_method, found = find_device(device, args.timeout)
    run = found | {
        "versions": versions(args.liger, args.torchao, args.unsloth),
        "command": shlex.join(["python", *sys.argv]),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(("POPCORN_", "LIGER_"))},
        "start_method": start_method,
        "workloads": {name: asdict(each) | {"about": str(each), "results": {}} for name, each in workloads.items()},
    }
    args.out.parent.mkdir(parents=True, exist_ok=True)
    save(run, args.out)
    order = [(name, *turn) for name, each in workloads.items() for turn in turns(each, args.variants, args.rounds)]
    at_once = args.at_once or max(1, min(os.cpu_count(), int(found.get("memory_gib", 40) // GIB_TO_WARM_UP)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        folders = {"liger": args.liger, "liger-fla": args.fla, "by-hand": args.liger, "unsloth": args.unsloth}
        folders["torchao"] = args.liger, args.torchao
        jobs = [(workloads[name], each, not turn, device, folders.get(each), caches) for name, each, turn in order]
        results = in_turns(start_method, jobs, at_once, args.timeout)
        for (name, variant, _), result in zip(order, results, strict=True):
            run["workloads"][name]["results"].setdefault(variant, []).append(result)
            run["seconds"] = time.monotonic() - started
            save(run, args.out)
            outcome = f"{rate([result]):,.0f} tokens/s" if result["status"] == "ok" else result["status"]
            error = result.get("error", "").strip().rpartition("\n")[2][:200]
            print(f"{run['seconds']:4.0f} s  {name} {variant}: {outcome}  {error}", file=sys.stderr, flush=True)
    print(tables(run))
    results = [each for workload in run["workloads"].values() for runs in workload["results"].values() for each in runs]
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
