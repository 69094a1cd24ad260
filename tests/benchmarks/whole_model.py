"""A whole model's training and decoding: unpatched, under Liger's patch, and under Popcorn's.

    python tests/benchmarks/whole_model.py --model llama --out results/llama

Each variant runs in a process of its own, since Liger's patch changes transformers for good. Popcorn is held to its
core wheel. Results are stored as they come, and then printed beside their targets and charted.
"""

import argparse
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
from model_report import chart, table

import popcorn

COMMON = {"num_key_value_heads": 8, "hidden_size": 2048, "tie_word_embeddings": True, "max_position_embeddings": 8192}
CORE_WHEEL = ("torch", "inductor", "popcorn")
SHAPES = {
    # Llama 3.2 1B, Qwen3 1.7B, and a toy that tries this script on a CPU.
    "llama": ("llama", {"vocab_size": 128256, "intermediate_size": 8192, "num_hidden_layers": 16}, 32),
    "qwen3": ("qwen3", {"vocab_size": 151936, "intermediate_size": 6144, "num_hidden_layers": 28}, 16),
    "toy": ("llama", {"vocab_size": 512, "intermediate_size": 128, "num_hidden_layers": 1, "hidden_size": 64}, 8),
}
VARIANTS = ("unpatched", "liger", "popcorn", "decode", "popcorn-compiled", "unpatched-compiled", "tune")
DECODE_BATCHES = (1, 2, 4, 8, 16, 32, 64)
WARM_UP_STEPS = 5
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build(shape):
    kind, sizes, heads = SHAPES[shape]
    config = transformers.AutoConfig.for_model(kind, **COMMON | sizes, num_attention_heads=heads)
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def timed(work):
    getattr(torch, DEVICE.type).synchronize()
    started = time.perf_counter()
    result = work()
    getattr(torch, DEVICE.type).synchronize()
    return time.perf_counter() - started, result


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
    return {"tokens_per_s": rate, "peak_gib": peak, "losses": losses}


def decode(model, args):
    """Seconds for 32 new tokens after a prompt of 32: the median of rounds in which the two take turns."""
    options = {"do_sample": False, "max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0}
    results = {}
    for batch in DECODE_BATCHES:
        ids = torch.randint(3, model.config.vocab_size, (batch, 32), device=DEVICE)
        rounds = {"unpatched": [], "popcorn": []}
        for _ in range(4):
            for name, change in (("unpatched", popcorn.unpatch), ("popcorn", popcorn.patch)):
                change(model.eval())
                rounds[name].append(timed(lambda: model.generate(ids, **options))[0])  # noqa: B023
        results[batch] = {name: statistics.median(times[1:]) for name, times in rounds.items()}
    return results


def run_variant(variant, args):
    for op in popcorn.KERNELS.values():
        offered = op.subject.implementations
        op.subject.implementations = {name: offered[name] for name in offered if name in CORE_WHEEL}
    if variant == "liger":
        from liger_kernel import transformers as liger

        getattr(liger, f"apply_liger_kernel_to_{SHAPES[args.model][0]}")()
    model = build(args.model)
    if variant == "decode":
        return decode(model, args)
    if variant.startswith(("popcorn", "tune")):
        popcorn.patch(model)
    if variant == "tune":
        seconds, tuning = timed(lambda: popcorn.tune(training_step(model, args)))
        return {"seconds": seconds, "summary": repr(tuning)}
    if variant.endswith("compiled"):
        model.compile(fullgraph=True)
    return train(model, args)


def launch(variant, args):
    with tempfile.TemporaryDirectory() as empty:
        variables = {"POPCORN_CACHE_DIR": empty}
        if variant == "tune":
            caches = {name: f"{empty}/{name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
            variables |= {"POPCORN_SKIP_REPORTS": "1", **caches}
        command = [sys.executable, __file__, *sys.argv[1:], "--inside", variant]
        return subprocess.run(command, env=os.environ | variables, check=False).returncode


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
    failed = [variant for variant in args.only if launch(variant, args)]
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
