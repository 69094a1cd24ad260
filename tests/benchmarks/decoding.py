"""Times `generate` on Llama 3.2 1B's shape: stock, with transformers' compiled static cache, and under Popcorn's patch.

    python tests/benchmarks/decoding.py --out results/decoding.json

Each variant and batch has a process. They warm up side by side from empty caches, and are timed one at a time. Rates
count the prompt's time. Results are written as they come, and what has not ended by `--seconds` is a timeout.
"""

import os

# A process that has asked CUDA itself for its devices cannot fork children that use them.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import argparse
import collections
import contextlib
import copy
import gc
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from decoding_agreement import shares_of_budget
from model_jobs import CACHES, PAUSE, Child
from model_training import release_memory
from model_workloads import LLAMA_1B, TINY, configure, random_model
from whole_model import find_device, positive, save, versions

import popcorn

VARIANTS = ("graphs", "static", "popcorn", "stock")
# A new process, whose first call finds the caches that `graphs` has filled.
RESTARTED = "graphs, restarted"
KERNELS = dict.fromkeys(("decode_attn", "decode_qkv", "decode_glu"), "popcorn:triton")
KERNELS |= dict.fromkeys(("rms_norm", "add_rms_norm"), "popcorn")


class Sizes(NamedTuple):
    """A pass after the `other_prompt` meets only new lengths."""

    config: dict
    prompt: int = 512
    new: int = 256
    other_prompt: int = 1100


TOY = Sizes(LLAMA_1B | TINY | {"num_hidden_layers": 2, "sliding_window": None}, 8, 4, 15)


class Generator:
    def __init__(self, variant, batch, sizes, device):
        self.variant, self.batch, self.sizes, self.device = variant, batch, sizes, device
        self.model = random_model(sizes.config, device).eval()
        self.options = {"do_sample": False, "pad_token_id": 0}
        self.options |= {"cache_implementation": "static"} if variant == "static" else {}
        # A real model has an end of text to look for, which costs launches. No token here is that one.
        self.options["eos_token_id"] = sizes.config["vocab_size"]

    def patch(self):
        if self.variant in ("stock", "static"):
            return None
        return popcorn.patch(self.model, cuda_graphs=self.variant != "popcorn")

    def prompts(self, length, padded=False):
        """If `padded`, all but the first have padding on the left."""
        ids = torch.randint(3, self.sizes.config["vocab_size"], (self.batch, length), device=self.device)
        padding = torch.arange(self.batch, device=self.device) * 37 % (length // 2) * padded
        mask = torch.arange(length, device=self.device) >= padding[:, None]
        return {"input_ids": ids, "attention_mask": mask.long()}

    def generate(self, given, new, **options):
        return self.model.generate(**given, max_new_tokens=new, **self.options | options)

    def seconds(self, given, new, **options):
        finish = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        finish()
        started = time.perf_counter()
        sequences = self.generate(given, new, **options)
        finish()
        assert sequences.shape[1] == given["input_ids"].shape[1] + new
        return time.perf_counter() - started

    def kernels(self, given, new):
        """By name, the launches and the microseconds of one token."""

        def totals(tokens):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                self.seconds(given, tokens)
            found = collections.defaultdict(lambda: torch.zeros(2))
            for event in profile.key_averages():
                found[event.key[:90]] += torch.tensor([event.count, event.self_device_time_total])
            return found

        few, many = totals(2), totals(2 + new)
        each = {name: ((many[name] - few[name]) / new).tolist() for name in many}
        ranked = sorted(each.items(), key=lambda item: -item[1][1])
        return {name: [round(value, 1) for value in values] for name, values in ranked if values[1] >= 0.5}


def measure(connection, variant, batch, sizes, device, args):
    def pause():
        release_memory()
        gc.freeze()
        connection.send(PAUSE)
        connection.recv()

    for name, backend in KERNELS.items() if args.force and variant.startswith("graphs") else ():
        popcorn.KERNELS[name][backend].__enter__()
    run = Generator(variant, batch, sizes, device)
    given, stock = run.prompts(sizes.prompt), copy.deepcopy(run.model) if variant == "graphs" else None
    if variant == RESTARTED:
        pause()
    started = time.perf_counter()
    report = run.patch()
    connection.send({"patch_s": time.perf_counter() - started, "first_call_s": run.seconds(given, sizes.new)})
    if variant == RESTARTED:
        return connection.send({"status": "ok"})
    if stock:
        padded = run.prompts(sizes.prompt, padded=True)
        result = run.generate(padded, sizes.new, return_dict_in_generate=True, output_logits=True)
        connection.send({"share_of_budget": max(shares_of_budget(stock, padded["attention_mask"], result))})
        connection.send({"not_captured": report.left.get("cuda_graphs"), "decodes": report.decodes})
        del stock, result
    if variant == "static":
        # Inductor records its graph in a later call.
        run.seconds(given, sizes.new)
    pause()
    times = [run.seconds(given, sizes.new) for _ in range({"graphs": 3, "static": 2}.get(variant, 1))]
    connection.send({"status": "ok", "seconds": times, "tokens_per_s": batch * sizes.new / min(times)})
    if variant == "graphs":
        sampled = min(run.seconds(given, sizes.new, do_sample=True) for _ in range(2))
        connection.send({"sampling_tokens_per_s": batch * sizes.new / sampled, "prompt_s": run.seconds(given, 1)})
    if report is not None:
        other = run.prompts(sizes.other_prompt, padded=True)
        connection.send({"new_lengths_s": [run.seconds(other, sizes.new) for _ in range(2)]})
    if variant == "graphs" and device.type == "cuda":
        connection.send({"kernels": run.kernels(given, 16)})
    release_memory()


def line(name, result):
    words = [f"{name:22}"]
    formats = {
        "tokens_per_s": "{:,.0f} tokens/s",
        "sampling_tokens_per_s": "{:,.0f} when sampling",
        "prompt_s": "prompt {:.3f} s",
        "patch_s": "patch {:.1f} s",
        "first_call_s": "first call {:.1f} s",
        "new_lengths_s": "new lengths {0[0]:.2f} s, then {0[1]:.2f} s",
        "share_of_budget": "logits at {:.2f} of their budget",
        "decodes": "runs {}",
        "not_captured": "NOT CAPTURED: {}",
        "error": "FAILED: {}",
    }
    words.append("; ".join(text.format(result[key]) for key, text in formats.items() if result.get(key)))
    rows = (
        f"\n    {us:7.1f} us in {count:4.1f}  {kernel}" for kernel, (count, us) in result.get("kernels", {}).items()
    )
    return " ".join(words) + "".join(rows)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="one JSON file for the whole run")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--batches", nargs="+", type=positive, default=(1, 32))
    parser.add_argument("--seconds", type=positive, default=110, help="for the whole run, after its imports")
    parser.add_argument("--force", action="store_true", help="`graphs` runs Popcorn's kernels, whatever the evidence")
    parser.add_argument("--tiny", action="store_true", help="toy shapes on the CPU, to try the script")
    return parser.parse_args()


def main():
    args, started = parse(), time.monotonic()
    sizes, device = (TOY, torch.device("cpu")) if args.tiny else (Sizes(LLAMA_1B), torch.device("cuda:0"))
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(configure(sizes.config))]
    start_method, found = find_device(device, args.seconds)
    run = found | {"versions": versions(), "command": shlex.join(["python", *sys.argv]), "sizes": sizes._asdict()}
    jobs = [(variant, batch) for variant in VARIANTS if variant in args.variants for batch in args.batches]
    if "graphs" in args.variants:
        jobs.insert(len(args.batches), (RESTARTED, args.batches[0]))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches, contextlib.ExitStack() as cleanup:
        os.environ.update({name: f"{caches}/{name}" for name in CACHES})
        gc.freeze()
        children = {f"{job[0]} x{job[1]}": Child(start_method, measure, *job, sizes, device, args) for job in jobs}
        for child in children.values():
            cleanup.callback(child.stop)

        def wait(child, share):
            child.wait(started + share * args.seconds - child.started)
            run.update(
                results={name: each.result for name, each in children.items()}, seconds=time.monotonic() - started
            )
            save(run, args.out)

        # One that is slow to warm up must leave the others their turns.
        for child in children.values():
            wait(child, 0.75)
        for name, child in children.items():
            child.resume()
            wait(child, 1.0)
            child.stop()
            print(f"{run['seconds']:4.0f} s  {line(name, child.result)}", flush=True)
    return int(any("error" in child.result for child in children.values()))


if __name__ == "__main__":
    sys.exit(main())
