"""Prints how many times faster each chunked recurrence is than its token-by-token reference, on the default device."""

import argparse
import time

import torch

from popcorn import KERNELS
from popcorn.backends.popcorn.chunked import ADAPTERS
from popcorn.declare.plan import usual_case
from popcorn.declare.samples import draw
from popcorn.evidence.environment import default_device, environment_of


def best_seconds(run, device, repeats):
    """A CPU is timed by the process's own time, which other processes do not lengthen."""
    on_gpu = device.type == "cuda"
    clock, times = time.perf_counter if on_gpu else time.process_time, []
    for _ in range(repeats):
        started = clock()
        run()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(clock() - started)
    return min(times)


def timings(op, case, backend, device, repeats):
    """Forward and backward, then forward alone."""
    arguments = draw(op.spec, case, device)
    leaves = [arguments[name].requires_grad_() for name in case.grad]
    upstream = torch.randn_like(arguments["v"])
    function = op.definition.named(backend).load()

    def both():
        torch.autograd.grad(op.spec.call(function, arguments), leaves, upstream)

    def forward():
        with torch.no_grad():
            op.spec.call(function, arguments)

    return [best_seconds(run, device, repeats) for run in (both, forward)]


def main():
    names = [adapter.op for adapter in ADAPTERS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--ops", nargs="+", choices=names, default=names, help="which to time")
    # The heads of a 340M DeltaNet.
    for flag, default in (("--heads", 8), ("--head-dim", 128), ("--tokens", 2048), ("--batch", 1), ("--repeats", 2)):
        parser.add_argument(flag, type=int, default=default, help="a count")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16", help="of every input"
    )
    given, device = parser.parse_args(), default_device()
    if min(given.heads, given.head_dim, given.tokens, given.batch, given.repeats) < 1:
        parser.error("every count must be at least 1")

    widths = dict.fromkeys(("key_dim", "value_dim"), given.head_dim)
    dims = {"batch": given.batch, "seq": given.tokens, "heads": given.heads, **widths}
    print(f"{environment_of(device)}, {torch.get_num_threads()} host threads; {given.dtype}, {dims}")
    print(f"{'reference / chunked':20}{'forward and backward':>34}{'forward':>34}")
    for name in given.ops:
        op = KERNELS[name]
        case = usual_case(op.spec, dims, given.dtype, grad=True)
        slow, fast = (timings(op, case, backend, device, given.repeats) for backend in ("torch", "popcorn"))
        cells = (f"{a * 1e3:.1f} / {b * 1e3:.1f} ms = {a / b:.1f}x" for a, b in zip(slow, fast, strict=True))
        print(f"{name:20}" + "".join(f"{cell:>34}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
