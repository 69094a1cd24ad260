"""Times TRL's SFT, DPO and GRPO steps, as TRL runs them by default and after `popcorn.patch(trainer)`.

    python tests/benchmarks/trl_steps.py --out results/trl.json

The model has Llama 3.2 1B's shape and random bf16 weights. Every step takes the same 8 chat-like rows, whose lengths a
model of two layers has met before. The first step, which makes the optimizer's state, is not timed.
"""

import os

# A process that has asked CUDA itself for its devices cannot fork children that use them.
os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}

import argparse
import contextlib
import gc
import random
import shlex
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import datasets
import torch
import transformers
import trl
from model_jobs import PAUSE, Child
from model_training import release_memory
from model_workloads import WORDS, WORKLOADS, batches, random_model, tokenizer
from whole_model import find_device, import_once, positive, save, versions

import popcorn

METHODS = ("SFT", "DPO", "GRPO")
VARIANTS = ("default", "popcorn")
PROMPT_SHARE = 0.4


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="one JSON file for the whole run")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--steps", type=positive, default=3, help="timed steps")
    parser.add_argument("--generated", type=positive, default=12, help="tokens in each of GRPO's completions")
    parser.add_argument("--timeout", type=positive, default=60, help="seconds for a warm-up, and for a turn")
    parser.add_argument("--tiny", action="store_true", help="a toy shape on the CPU, to try the script")
    args = parser.parse_args()
    if args.out.is_dir():
        parser.error(f"--out must name a file, but {args.out} is a folder")
    return args


def examples(method, workload):
    """One step's. DPO and GRPO make two rows of each."""
    draws, lengths = random.Random(0), batches(workload)[0]["attention_mask"].sum(1).tolist()

    def text(length):
        return "".join(f" {word}" for word in draws.choices(WORDS[3:], k=max(1, round(length))))

    def reply(length):
        return text((1 - PROMPT_SHARE) * length)

    if method == "SFT":
        return [{"prompt": text(PROMPT_SHARE * length), "completion": reply(length)} for length in lengths]
    pairs = zip(lengths[::2], lengths[1::2], strict=True)
    rows = [{"prompt": text(PROMPT_SHARE * one), "chosen": reply(one), "rejected": reply(two)} for one, two in pairs]
    return rows if method == "DPO" else [{"prompt": row["prompt"]} for row in rows]


def reward(completion_ids, **rest):
    return [float(sum(ids) % 7) for ids in completion_ids]


def build_trainer(method, workload, device, folder, steps, generated):
    rows, more = examples(method, workload), {}
    settings = {"max_steps": steps, "per_device_train_batch_size": len(rows), "use_cpu": device.type == "cpu"}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    if method == "GRPO":
        more = {"reward_funcs": reward}
        settings |= {"num_generations": 2, "per_device_train_batch_size": 2 * len(rows)}
        settings |= {"max_completion_length": generated}
    else:
        more = {"ref_model": random_model(workload.config, device)} if method == "DPO" else {}
        settings |= {"max_length": None}
    trainer = getattr(trl, f"{method}Trainer")(
        random_model(workload.config, device),
        args=getattr(trl, f"{method}Config")(folder, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        **more,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


class Clock(transformers.TrainerCallback):
    def __init__(self, device):
        self.device, self.seconds = device, []

    def now(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def on_step_begin(self, *args, **kwargs):
        self.began = self.now()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(self.now() - self.began)


def train(method, variant, workload, device, steps, generated):
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(method, workload, device, folder, steps, generated)
        report = {"report": repr(popcorn.patch(trainer))} if variant == "popcorn" else {}
        trainer.add_callback(clock := Clock(device))
        trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    found = {name: [log[name] for log in logs] for name in ("loss", "grad_norm", "entropy")}
    return report | found | {"seconds": clock.seconds, "tokens_a_step": logs[0]["num_tokens"]}


def measure(connection, method, variant, workload, device, args):
    with popcorn.trace(quiet=True) as trace:
        train(method, variant, workload.shallow(), device, 1, args.generated)
    release_memory()
    gc.freeze()
    connection.send({"dispatch": str(trace)} if variant == "popcorn" else {})
    connection.send(PAUSE)
    connection.recv()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    found = train(method, variant, workload, device, 1 + args.steps, args.generated)
    peak = torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else None
    connection.send(found | {"status": "ok", "step_s": statistics.median(found["seconds"][1:]), "peak_gib": peak})
    release_memory()


def main():
    args, started = parse(), time.monotonic()
    workload = replace(WORKLOADS["sft"].tiny() if args.tiny else WORKLOADS["sft"], steps=0)
    device = torch.device("cpu" if args.tiny else "cuda:0")
    datasets.disable_progress_bars()
    import_once([workload])
    for name in (f"{method}{kind}" for method in args.methods for kind in ("Trainer", "Config")):
        getattr(trl, name)
    start_method, run = find_device(device, args.timeout)
    run |= {"versions": versions() | {"trl": trl.__version__}, "command": shlex.join(["python", *sys.argv])}
    run |= {"about": str(workload), "start_method": start_method, "results": {method: {} for method in args.methods}}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    gc.freeze()
    with contextlib.ExitStack() as cleanup:
        children = {}
        for job in ((method, variant) for method in args.methods for variant in VARIANTS):
            children[job] = Child(start_method, measure, *job, workload, device, args)
            cleanup.callback(children[job].stop)
        for child in children.values():
            child.wait(args.timeout)
        for (method, variant), child in children.items():
            child.resume()
            child.wait(args.timeout)
            child.stop()
            result = run["results"][method][variant] = child.result
            save(run | {"seconds": time.monotonic() - started}, args.out)
            outcome = result.get("error") or f"{result['step_s']:.3f} s a step, first loss {result['loss'][0]:.4f}"
            print(method, variant, outcome, f"{result['peak_gib']:.1f} GiB" if result.get("peak_gib") else "")
    return int(any("error" in child.result for child in children.values()))


if __name__ == "__main__":
    sys.exit(main())
