"""One model in every mode: eager and compiled training, decoding, and `popcorn.tune`.

    python tests/benchmarks/whole_model.py --model llama --out results/llama

Each variant runs in a process of its own, since Liger's patch changes transformers for good. They compile side by side,
and are then timed one at a time. Popcorn is held to its core wheel. Results are stored as they come, and then printed
beside their targets and charted.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from model_modes_report import chart, table
from model_training import now, profiling, release_memory
from model_variants import hold_to_core_wheel
from model_workloads import random_model

import popcorn
from popcorn.checks.device_lock import DeviceLock

COMMON = {"num_key_value_heads": 8, "hidden_size": 2048, "tie_word_embeddings": True, "max_position_embeddings": 8192}
SHAPES = {
    # Llama 3.2 1B, Qwen3 1.7B, and a toy that tries this script on a CPU.
    "llama": ("llama", {"vocab_size": 128256, "intermediate_size": 8192, "num_hidden_layers": 16}, 32),
    "qwen3": ("qwen3", {"vocab_size": 151936, "intermediate_size": 6144, "num_hidden_layers": 28}, 16),
    "toy": ("llama", {"vocab_size": 512, "intermediate_size": 128, "num_hidden_layers": 1, "hidden_size": 64}, 8),
}
VARIANTS = ("unpatched", "liger", "popcorn", "decode", "popcorn-compiled", "unpatched-compiled", "tune")
DECODE_BATCHES = (1, 2, 4, 8, 16, 32, 64)
DECODE_ROUNDS = 3
WARM_UP_STEPS = 5
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
READY = "ready to be timed\n"
# Each compiling model holds a whole step's activations.
BYTES_TO_COMPILE_TWO = 128 * 2**30


def build(shape, **changes):
    kind, sizes, heads = SHAPES[shape]
    return random_model(COMMON | sizes | changes | {"model_type": kind, "num_attention_heads": heads}, DEVICE)


def timed(work):
    started = now(DEVICE)
    result = work()
    return now(DEVICE) - started, result


def training_step(model, args):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # A few batches in turn, so that the loss has something to learn.
    shape, generator = (4, args.batch, args.length), torch.Generator().manual_seed(0)
    batches = torch.randint(model.config.vocab_size, shape, generator=generator).to(DEVICE)

    def step(number=0):
        ids = batches[number % len(batches)]
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def kernel_times(step):
    """Milliseconds by kernel, in one more step."""
    with profiling(DEVICE) as (kernel_ms, _):
        step()
    return dict(kernel_ms.most_common())


def train(model, args):
    step, seconds, losses = training_step(model.train(), args), [], []
    for number in range(args.steps):
        if number == WARM_UP_STEPS and DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        spent, loss = timed(lambda: step(number))  # noqa: B023
        seconds.append(spent)
        losses.append(loss.item())
    peak = torch.cuda.max_memory_allocated() / 2**30 if DEVICE.type == "cuda" else None
    rate = args.batch * args.length / statistics.median(seconds[WARM_UP_STEPS:])
    return {"tokens_per_s": rate, "peak_gib": peak, "losses": losses, "kernel_ms": kernel_times(step)}


def decode(model, timed_rounds):
    """Seconds for 16 new tokens after a prompt of 32: the median of rounds in which the two take turns."""
    options = {"do_sample": False, "max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0}
    results = {}
    for batch in DECODE_BATCHES:
        ids = torch.randint(3, model.config.vocab_size, (batch, 32), device=DEVICE)
        rounds = {"unpatched": [], "popcorn": []}
        for _ in range(timed_rounds):
            for name, change in (("unpatched", popcorn.unpatch), ("popcorn", popcorn.patch)):
                change(model.eval())
                rounds[name].append(timed(lambda: model.generate(ids, **options))[0])  # noqa: B023
        results[batch] = {name: statistics.median(times) for name, times in rounds.items()}
    return results


def model_for(variant, args, **changes):
    model = build(args.model, **changes)
    if variant.startswith(("popcorn", "tune")):
        popcorn.patch(model)
    if variant.endswith("compiled"):
        model.compile(fullgraph=True)
    return model


def warm_up(variant, args):
    """Compiles what the variant needs, and changes no weight. Only a compiled model is worth keeping."""
    if variant == "decode":
        decode(build(args.model, num_hidden_layers=1), 1)
    elif variant not in ("tune", "unpatched"):
        whole = variant.endswith("compiled")
        model = model_for(variant, args, **{} if whole else {"num_hidden_layers": 1}).train()
        ids = torch.randint(model.config.vocab_size, (4, args.batch, args.length), device=DEVICE)[0]
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()
        return model if whole else None
    return None


def run_variant(variant, args):
    hold_to_core_wheel()
    if variant == "liger":
        from liger_kernel import transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{SHAPES[args.model][0]}")()
    model = warm_up(variant, args)
    release_memory()
    print(READY, end="", flush=True)
    input()
    model = model_for(variant, args) if model is None else model
    if variant == "decode":
        return decode(model, DECODE_ROUNDS)
    if variant == "tune":
        seconds, tuning = timed(lambda: popcorn.tune(training_step(model, args)))
        return {"seconds": seconds, "summary": repr(tuning)}
    return train(model, args)


def start(variant, cleanup):
    empty = cleanup.enter_context(tempfile.TemporaryDirectory())
    variables = {"POPCORN_CACHE_DIR": empty}
    if variant == "tune":
        caches = {name: f"{empty}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        # Its workers queue for the device in TMPDIR, and must not wait for the turn that this script holds.
        variables |= {"POPCORN_SKIP_REPORTS": "1", "TMPDIR": empty, **caches}
    command = [sys.executable, __file__, *sys.argv[1:], "--inside", variant]
    process = subprocess.Popen(command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    cleanup.callback(process.kill)
    return process


def run_variants(variants):
    """Returns those that failed."""
    roomy = DEVICE.type != "cuda" or torch.cuda.get_device_properties(DEVICE).total_memory >= BYTES_TO_COMPILE_TWO
    with contextlib.ExitStack() as cleanup:
        processes = {}
        for group in [variants] if roomy else [[variant] for variant in variants]:
            processes |= {variant: start(variant, cleanup) for variant in group}
            for variant in group:
                next((line for line in processes[variant].stdout if line.decode().endswith(READY)), None)
        print(f"{time.strftime('%X')} compiled; waiting for the device to be free", file=sys.stderr)
        lock = cleanup.enter_context(contextlib.closing(DeviceLock(DEVICE)))
        while not lock.try_timing():
            time.sleep(0.2)
        for variant, process in processes.items():
            print(f"{time.strftime('%X')} timing {variant}", file=sys.stderr)
            process.communicate(b"\n")
        return [variant for variant, process in processes.items() if process.returncode]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="llama")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results and the chart")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be more than the {WARM_UP_STEPS} that warm up")
    if DEVICE.type != "cuda" and args.model != "toy":
        parser.error("this machine has no CUDA GPU; --model toy tries the script on a CPU")
    args.out.mkdir(parents=True, exist_ok=True)
    if args.inside:
        (args.out / f"{args.inside}.json").write_text(json.dumps(run_variant(args.inside, args)))
        return 0
    failed = run_variants(list(dict.fromkeys(args.only)))
    results = {name: json.loads((args.out / f"{name}.json").read_text()) for name in args.only if name not in failed}
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    title = f"{args.model}, {args.batch}×{args.length} tokens, {card}"
    summary = f"{title}, torch {torch.__version__}, transformers {transformers.__version__}\n{table(results)}"
    (args.out / "summary.md").write_text(summary)
    print(summary, *(f"{variant} failed" for variant in failed), sep="\n")
    chart(results, title, args.out / "chart.svg")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
