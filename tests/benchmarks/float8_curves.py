"""Trains a small Llama on real text: in bf16 with two seeds, and in float8 with the first.

    python tests/benchmarks/float8_curves.py --out results/float8-curves.json
    python tests/benchmarks/float8_curves.py --out results/float8-curves.json --chart docs/float8-curves.svg

The text is the source of torch and transformers, and no token is seen twice. A seed draws the weights and the order.
The final loss is on other files, and in bf16 for every run. With `--chart` it only draws an earlier run.
"""

import argparse
import itertools
import json
import random
import shlex
import sys
import time
from pathlib import Path

import tokenizers
import torch
import transformers
from curves import table
from model_workloads import LLAMA_1B, random_model
from whole_model import positive, versions

import popcorn

CONFIG = LLAMA_1B | {"vocab_size": 8192, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6}
CONFIG |= {"num_attention_heads": 12, "num_key_value_heads": 4, "use_cache": False}
TINY = {"vocab_size": 512, "hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 6, "num_key_value_heads": 2}
RUNS = {"bf16, seed 0": (0, False), "bf16, seed 1": (1, False), "float8, seed 0": (0, True)}
HELD_OUT_BATCHES, FILES_AT_ONCE, LONGEST_FILE = 16, 256, 100_000
TARGET = 0.01


def text_in_rows(count, length, vocab):
    files = sorted(path for library in (torch, transformers) for path in Path(library.__file__).parent.rglob("*.py"))
    random.Random(0).shuffle(files)
    texts = (path.read_text(errors="replace")[:LONGEST_FILE] for path in files)
    words, ids, some = tokenizers.ByteLevelBPETokenizer(), [], list(itertools.islice(texts, FILES_AT_ONCE))
    words.train_from_iterator(some, vocab, show_progress=False)
    while (found := sum(map(len, ids))) < count * length:
        if not some:
            sys.exit(f"there are only {found:,} tokens, not {count * length:,}: pass fewer --steps")
        ids += [torch.tensor(each.ids, dtype=torch.long) for each in words.encode_batch(some)]
        some = list(itertools.islice(texts, FILES_AT_ONCE))
    return torch.cat(ids)[: count * length].view(count, length)


def train(config, rows, held_out, size, seed, float8):
    """Each step's loss, and the final one."""
    device, steps = rows.device, len(rows) // size
    model = random_model(config, device, seed=seed).float().train()
    popcorn.patch(model, float8=float8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), fused=True)
    schedule, losses = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps), []

    def loss_on(ids):
        with torch.autocast(device.type, torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss

    for ids in rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))].split(size):
        (loss := loss_on(ids)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    model.eval()
    with torch.no_grad():
        return torch.stack(losses).tolist(), torch.stack([loss_on(ids) for ids in held_out.split(size)]).mean().item()


def summary(run):
    first, second, float8 = (run["final"][name] for name in RUNS)
    gap = float8 / first - 1
    return (
        f"{table(run['losses'])}\n\nHeld out: {first:.4f} and {second:.4f} in bf16, and {float8:.4f} in float8: "
        f"{gap:+.2%} on the same seed" + ("" if abs(gap) <= TARGET else f", past {TARGET:.0%} ✗")
    )


def chart(run, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure((7, 3.5), layout="constrained")
    axes = figure.subplots()
    for (name, losses), colour in zip(run["losses"].items(), ("#7d848b", "#c4c8cc", "#e8a317"), strict=True):
        size = max(1, len(losses) // 100)
        means = torch.tensor(losses).unfold(0, size, size).mean(1).tolist()
        label = f"{name}: {run['final'][name]:.3f} held out"
        axes.plot([size * (1 + at) for at in range(len(means))], means, color=colour, label=label, linewidth=1.2)
    axes.set(xlabel="step", ylabel="training loss", title=f"A small Llama on one {run['card']}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "popcorn", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for every step's loss")
    parser.add_argument("--steps", type=positive, default=1000)
    parser.add_argument("--rows", type=positive, default=32, help="rows in a batch")
    parser.add_argument("--length", type=positive, default=512, help="tokens in a row")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw from --out")
    parser.add_argument("--tiny", action="store_true", help="a toy shape on the CPU, where float8 is emulated")
    args = parser.parse_args()
    if args.chart:
        if not args.out.is_file():
            parser.error(f"--chart draws an earlier run, but there is no {args.out}")
        return chart(json.loads(args.out.read_text()), args.chart)
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("no CUDA GPU can be used; --tiny tries the script on a CPU")
    device, config = (torch.device("cpu"), CONFIG | TINY) if args.tiny else (torch.device("cuda"), CONFIG)
    text = text_in_rows((args.steps + HELD_OUT_BATCHES) * args.rows, args.length, config["vocab_size"]).to(device)
    held_out, rows = text.tensor_split([HELD_OUT_BATCHES * args.rows])
    card = "CPU" if args.tiny else torch.cuda.get_device_name()
    run = {"card": card, "versions": versions(), "command": shlex.join(["python", *sys.argv]), "config": config}
    run |= {"losses": {}, "final": {}, "seconds": {}}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for name, (seed, float8) in RUNS.items():
        started = time.monotonic()
        run["losses"][name], run["final"][name] = train(config, rows, held_out, args.rows, seed, float8)
        run["seconds"][name] = time.monotonic() - started
        args.out.write_text(json.dumps(run) + "\n")
    # A trace slows every call, so it watches one more step.
    with popcorn.trace(quiet=True) as trace:
        train(config, rows[: args.rows], held_out[: args.rows], args.rows, 0, True)
    run["choices"] = dict(trace.choices)
    args.out.write_text(json.dumps(run) + "\n")
    print(summary(run), *(f"{op} ran {dict(ran)}" for op, ran in trace.choices.items() if "float8" in op), sep="\n")
    return None


if __name__ == "__main__":
    main()
