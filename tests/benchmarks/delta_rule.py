"""Times our gated delta rule beside FLA's on one GPU, with the norm of q and k inside, and prints JSON.

    python tests/benchmarks/delta_rule.py --out results/delta_rule.json

FLA is called directly, and searches for its tiles first, which takes minutes.
"""

import argparse
import importlib.metadata
import json
import shlex
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from popcorn import KERNELS
from popcorn.checks.untuned import skip_search

WIDTH = 128
# Batch, tokens, heads of q and k, value heads, and packed sequences.
SHAPES = {
    "4x4096": (4, 4096, 16, 16, 0),
    "2x4096-grouped": (2, 4096, 16, 32, 0),
    "1x32768-grouped": (1, 32768, 16, 32, 0),
    "packed-grouped": (1, 8192, 16, 32, 12),
    "decode-grouped": (32, 1, 16, 32, 0),
}


def inputs(batch, tokens, heads, value_heads, packed):
    torch.manual_seed(0)
    with torch.device("cuda"):
        q, k, v = (torch.randn(batch, tokens, count, WIDTH).bfloat16() for count in (heads, heads, value_heads))
        g, beta = torch.randn(2, batch, tokens, value_heads)
        options = {}
        if packed:
            inner = torch.randint(1, tokens, (packed - 1,)).sort().values
            options["cu_seqlens"] = torch.cat([inner[:1] * 0, inner, inner[:1] * 0 + tokens]).int()
        if tokens == 1:
            options |= {"initial_state": torch.randn(batch, value_heads, WIDTH, WIDTH), "output_final_state": True}
    return [each.requires_grad_() for each in (q, k, v, F.logsigmoid(g) / 16, beta.sigmoid().bfloat16())], options


def popcorn_rule(*tensors, **options):
    result = KERNELS["gated_delta_rule"](*tensors, **options, normalize_qk=True, backend="popcorn:triton")
    return result[0] if options.get("output_final_state") else result


def fla_rule(q, k, v, g, beta, **options):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    kernel = fused_recurrent_gated_delta_rule if q.shape[1] == 1 else chunk_gated_delta_rule
    return kernel(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)[0]


def timed(run, calls=10, rounds=5):
    """The first call's seconds, and the median of later ones back to back, which the host may bound."""

    def seconds(count):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            run()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / count

    first = seconds(1)
    return {"first_s": round(first, 2), "ms": round(1e3 * statistics.median(seconds(calls) for _ in range(rounds)), 4)}


def measured(rule, tensors, options, backward):
    """The figures, and the output with its gradients."""
    with torch.no_grad():
        figures, results = {"forward": timed(lambda: rule(*tensors, **options))}, [rule(*tensors, **options)]
    if backward:
        upstream = tensors[2].detach().flip(1)
        figures["both"] = timed(lambda: torch.autograd.grad(rule(*tensors, **options), tensors, upstream))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        out = rule(*tensors, **options)
        figures["held_mib"] = round((torch.cuda.memory_allocated() - before - out.nbytes) / 2**20)
        results += torch.autograd.grad(out, tensors, upstream)
        figures["peak_mib"] = round((torch.cuda.max_memory_allocated() - before) / 2**20)
    return figures, results


def compared(shape, with_fla):
    tensors, options = inputs(*shape)
    trains = shape[1] > 1
    row = dict(zip(("batch", "tokens", "heads", "value_heads", "packed"), shape, strict=True))
    row["popcorn"], ours = measured(popcorn_rule, tensors, options, trains)
    if with_fla:
        row["fla"], theirs = measured(fla_rule, tensors, options, trains)
        gaps = ((a.float() - b.float()).norm() / b.float().norm() for a, b in zip(ours, theirs, strict=True))
        row["largest_relative_difference"] = round(max(map(float, gaps)), 5)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="which to time")
    parser.add_argument("--untuned", action="store_true", help="skip FLA's search, as a call through Popcorn does")
    parser.add_argument("--out", type=Path, help="a file for the JSON, written again after each shape")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    if given.untuned:
        skip_search("fla")
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    import triton

    versions = {"torch": torch.__version__, "triton": triton.__version__, "fla": installed.get("fla-core")}
    run = {"card": torch.cuda.get_device_name(), "versions": versions, "command": shlex.join(["python", *sys.argv])}
    run |= {"dtype": "bfloat16", "width": WIDTH, "fla_searched": not given.untuned, "shapes": {}}
    for name in given.shapes:
        run["shapes"][name] = compared(SHAPES[name], versions["fla"] is not None)
        if given.out:
            given.out.write_text(json.dumps(run, indent=1) + "\n")
    print(json.dumps(run, indent=1))


if __name__ == "__main__":
    main()
