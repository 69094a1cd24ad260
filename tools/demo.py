"""Checks and times a few ops on this machine, shows which implementation wins at each size, and makes a call."""

import sys

import torch

from popcorn.bench.cli import main
from popcorn.bench.terminal import Exit
from popcorn.kernels import rms_norm

OPS = ["rms_norm", "swiglu"]

# A failed case is a finding, and dispatch steps around it.
if (code := main(["fill", *OPS, "--limit", "10"])) not in (Exit.OK, Exit.FAILED):
    sys.exit(code)
main(["winners", *OPS])

device, dtype, width = ("cuda", torch.bfloat16, 4096) if torch.cuda.is_available() else ("cpu", torch.float32, 768)
x = torch.randn(1024, width, dtype=dtype, device=device, requires_grad=True)
weight = torch.ones(width, dtype=dtype, device=device, requires_grad=True)
print(rms_norm.explain(x, weight))
y = rms_norm(x, weight)
y.sum().backward()
difference = (y - rms_norm.reference(x, weight)).abs().max().item()
print(f"\nrms_norm(x, weight) gave {list(y.shape)}, at most {difference:.1e} from the reference, and its gradients.")
