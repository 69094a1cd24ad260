"""The short convolution and the Mamba-2 scan before the judge: in Triton's interpreter, or on the GPU."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS
from popcorn.declare.samples import draw

BACKEND = "popcorn:triton"
STATES = {"initial_state": True, "output_final_state": True}
SILU = {"activation": "silu", "bias": True}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def convolution(seq, width=4, channels=16, dtype="bfloat16", grad=True, **changes):
    dims = {"batch": 2, "seq": seq, "channels": channels, "width": width}
    return "causal_conv1d", small_case("causal_conv1d", dims, dtype, grad, **changes)


def scan(seq, head_dim=8, state_dim=24, heads=4, dtype="bfloat16", grad=True, batch=1, **changes):
    dims = {"batch": batch, "seq": seq, "heads": heads, "head_dim": head_dim, "groups": 2, "state_dim": state_dim}
    return "mamba2_scan", small_case("mamba2_scan", dims, dtype, grad, **changes)


@pytest.mark.parametrize(
    "call",
    [
        convolution(11, **SILU, **STATES),
        convolution(9, 3, 17, "float32", cu_seqlens=True, **STATES),
        convolution(2, 7, dtype="float16", **STATES),
        convolution(3, 1, 300, activation="swish"),
        convolution(1, grad=False, **SILU, **STATES),
        scan(70, D=True, **STATES),
        scan(40, dtype="float32", heads=2, cu_seqlens=True, **STATES),
        scan(5, 72, 136, heads=2, dtype="float16"),
        scan(1, 24, batch=2, grad=False, D=True, **STATES),
    ],
    ids=str,
)
def test_options_dtypes_and_sizes(call, triton_device):
    assert_passes(call[0], BACKEND, call[1], triton_device)


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        convolution(6, cu_seqlens=True, **SILU, **STATES),
        convolution(9, 3, 17, "float32"),
        scan(70, D=True, **STATES),
        scan(40, dtype="float16", cu_seqlens=True, **STATES),
    ],
    ids=str,
)
def test_every_hazard(call, triton_device):
    assert_passes(call[0], BACKEND, call[1], triton_device, thorough=True)


@pytest.mark.parametrize("make", [convolution, functools.partial(scan, heads=2)])
def test_empty_sequences_and_ones_shorter_than_the_filter(make, triton_device):
    name, case = make(6, dtype="float32", cu_seqlens=True, **STATES)
    op, edges = KERNELS[name], [0, 0, 1, 3, 3, case.dims["seq"]]
    case = case._replace(dims=case.dims | {"boundaries": len(edges), "states": len(edges) - 1})
    arguments = draw(op.spec, case, triton_device) | {"cu_seqlens": torch.tensor(edges, device=triton_device)}
    inputs = [arguments[name].requires_grad_() for name in case.grad]

    def with_gradients(backend):
        results = op(**arguments, backend=backend)
        return results, torch.autograd.grad(sum(each.sin().sum() for each in results), inputs)

    torch.testing.assert_close(with_gradients(BACKEND), with_gradients("torch"), rtol=1e-3, atol=1e-3)


def test_slices_of_a_projection_are_read_where_they_lie(triton_device):
    from popcorn.backends.popcorn.state_space.sequences import readable

    _, x, b, _ = torch.zeros(2, 5, 120, device=triton_device).split([32, 48, 16, 24], 2)
    assert all(readable(each) is each for each in (x, x.unflatten(2, (3, 16)), b.unflatten(2, (1, 16))))
    assert readable(x[..., 1:]).is_contiguous()


@pytest.mark.parametrize(
    "call",
    [
        "86 bfloat16 128 256",
        *(slow(f"{arch} bfloat16 64 128") for arch in (80, 86, 90, 100)),
        *(slow(f"{arch} {dtype} 128 256") for arch in (86, 90) for dtype in ("float16", "float32")),
        slow("90 bfloat16 128 256"),
    ],
)
def test_the_kernels_fit_shared_memory_and_no_length_compiles_them_again(call, tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("state_space_ahead_of_time.py")
    result = subprocess.run([sys.executable, script, *call.split()], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    limit, compiled = json.loads(result.stdout)
    assert len(compiled) == len(dict(compiled)) == 7
    assert [each for each in compiled if each[1] > limit] == []
