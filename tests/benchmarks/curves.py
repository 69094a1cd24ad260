"""Trains a small Llama on real text, unpatched and patched, and compares the two loss curves.

    python tests/benchmarks/curves.py --out results/curves.json

The text is the Python language reference that every Python carries, a paragraph a row. A third run, unpatched and with
the batches in another order, shows how far two honest runs differ.
"""

import argparse
import json
import random
import shlex
import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
from model_workloads import IGNORED, LLAMA_1B, random_model
from torch.nn.utils.rnn import pad_sequence
from whole_model import positive, versions

import popcorn

CONFIG = LLAMA_1B | {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 8, "num_key_value_heads": 2, "use_cache": False}
TINY = {"hidden_size": 64, "intermediate_size": 64}
LONGEST, SPANS = 256, 6


def paragraphs():
    pieces = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    texts = sorted({each for each in pieces if len(each) > 100})
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(texts, CONFIG["vocab_size"], show_progress=False)
    return [torch.tensor(each.ids[:LONGEST]) for each in words.encode_batch(texts)]


def batch(rows):
    """The first quarter of each row is a prompt."""
    labels = [row.masked_fill(torch.arange(len(row)) < len(row) / 4, IGNORED) for row in rows]
    real = pad_sequence([torch.ones_like(row) for row in rows], True)
    return {
        "input_ids": pad_sequence(rows, True),
        "attention_mask": real,
        "labels": pad_sequence(labels, True, IGNORED),
    }


def train(config, batches, device, patched):
    model = random_model(config, device).float().train()
    if patched:
        popcorn.patch(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True), []
    for inputs in batches:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**{name: value.to(device) for name, value in inputs.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()


def table(losses):
    steps = min(map(len, losses.values()))
    size = -(-steps // SPANS)
    spans = [(start, min(start + size, steps)) for start in range(0, steps, size)]
    rows = [["Steps", *(f"{start + 1} to {end}" for start, end in spans)], ["---"] * (1 + len(spans))]
    rows += [[name, *(f"{statistics.mean(each[a:b]):.3f}" for a, b in spans)] for name, each in losses.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a JSON file for every step's loss")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--rows", type=positive, default=64, help="paragraphs in a batch")
    parser.add_argument("--tiny", action="store_true", help="a toy shape on the CPU, to try the script")
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() and not args.tiny else "cpu")
    config, rows, draws = CONFIG | TINY if args.tiny else CONFIG, paragraphs(), random.Random(0)
    batches = [batch(draws.choices(rows, k=args.rows)) for _ in range(args.steps)]
    # Otherwise the unpatched model would wait for a cuDNN plan at each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with popcorn.trace(quiet=True) as trace:
        patched = train(config, batches, device, patched=True)
    losses = {"unpatched": train(config, batches, device, patched=False), "patched": patched}
    losses["unpatched, in another order"] = train(config, batches[::-1], device, patched=False)
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    run = {"card": card, "versions": versions(), "command": shlex.join(["python", *sys.argv]), "config": config}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(json.dumps(run | {"choices": dict(trace.choices), "losses": losses}) + "\n")
    print(table(losses))
    print(
        f"The largest gap at any step: {max(abs(a - b) for a, b in zip(patched, losses['unpatched'], strict=True)):.4f}"
    )


if __name__ == "__main__":
    main()
