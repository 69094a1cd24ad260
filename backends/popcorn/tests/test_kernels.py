"""The first-party kernels before the whole judge: in Triton's interpreter, or on the GPU if there is one."""

import contextlib

import pytest
import torch
from offered import TRITON_OPS, distinct, shortened

from popcorn import KERNELS, DispatchError
from popcorn.declare.plan import check_cases, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge


def verdict_on(op, case, device, thorough):
    return judge(op.spec, op["popcorn"], case, draw(op.spec, case, device), device, thorough)


SLOWEST_TO_INTERPRET = ("rope", "rotary_embedding", "momoe")


@pytest.mark.parametrize(
    "name",
    [pytest.param(each, marks=pytest.mark.slow) if each in SLOWEST_TO_INTERPRET else each for each in TRITON_OPS],
)
def test_every_hazard_in_bf16(name, triton_device):
    op = KERNELS[name]
    case = next(
        item.case
        for item in check_cases(op.spec, "cuda")
        if item.case.grad and any(ragged in op.spec.shape_class(item.case.dims) for ragged in ("odd", "even"))
    )
    verdict = verdict_on(op, shortened(op.spec, case), triton_device, thorough=True)
    assert verdict.status == "pass", verdict.reason


@pytest.mark.parametrize("name", TRITON_OPS)
def test_every_dtype_option_and_width(name, triton_device):
    op = KERNELS[name]
    cases = [item.case for item in check_cases(op.spec, "cpu") if max(item.case.dims.values()) < 100_000]
    verdicts = [(case, verdict_on(op, case, triton_device, thorough=False)) for case in distinct(op.spec, cases)]
    assert [f"{case}: {verdict.reason}" for case, verdict in verdicts if verdict.status != "pass"] == []


def test_a_norms_backward_adds_up_many_groups_of_rows(triton_device):
    op = KERNELS["layer_norm"]
    case = usual_case(op.spec, {"...": 203, "normalized_shape": 100}, "float32", True, {"bias": True})
    assert verdict_on(op, case, triton_device, thorough=False).status == "pass"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_head_in_several_chunks(dtype, triton_device, monkeypatch):
    monkeypatch.setattr("popcorn.backends.popcorn.linear_loss.CHUNK_BYTES", 1)
    monkeypatch.setattr("popcorn.backends.popcorn.linear_loss.MOST_BFLOAT16_CHUNKS", 1)
    op = KERNELS["linear_cross_entropy"]
    case = usual_case(op.spec, {"...": 260, "hidden": 8, "vocab": 19}, dtype, True, {"bias": True})
    verdict = verdict_on(op, case, triton_device, thorough=False)
    assert verdict.status == "pass", verdict.reason


@pytest.mark.parametrize(("dtype", "stats"), [("bfloat16", True), ("float32", True), ("float16", False)])
def test_log_probabilities_in_several_slices(dtype, stats, triton_device, monkeypatch):
    monkeypatch.setattr("popcorn.backends.popcorn.logprobs.SLICE_BYTES", 1)
    op, changes = KERNELS["linear_logprobs"], {"bias": True, "return_stats": stats, "softcap": 4.0, "temperature": 0.7}
    case = usual_case(op.spec, {"...": 6, "hidden": 4, "vocab": 523}, dtype, True, changes)
    verdict = verdict_on(op, case, triton_device, thorough=False)
    assert verdict.status == "pass", verdict.reason


def test_log_probabilities_of_a_frozen_head_and_of_labels_out_of_range(triton_device):
    # It imports Triton.
    from torch.utils.flop_counter import FlopCounterMode

    x, weight = torch.randn(3, 4, device=triton_device, requires_grad=True), torch.randn(8, 4, device=triton_device)
    labels = torch.tensor([0, 2**40, -1], device=triton_device)
    with FlopCounterMode(display=False) as counter:
        found = KERNELS["linear_logprobs"](x, weight, labels, backend="popcorn")
        found.sum().backward()
    assert found.isnan().tolist() == x.grad.isnan().all(1).tolist() == [False, True, True]
    assert counter.get_total_flops() == 3 * (2 * 3 * 4 * 8)


def test_a_float32_weights_gradient_does_not_overflow_under_float16_autocast(triton_device):
    x, weight = torch.full((64, 8), 4.0, device=triton_device), torch.full((8, 8), 0.25, device=triton_device)
    down = weight.clone().requires_grad_()
    with torch.autocast(triton_device.type, torch.float16):
        y = KERNELS["swiglu_mlp"](x, weight, weight, down, backend="popcorn")
    y.backward(torch.full_like(y, 32))
    # Each of 64 tokens adds 32 * silu(8) * 8, and float16 ends at 65,504.
    torch.testing.assert_close(down.grad, torch.full_like(down, 2**17), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("deepest", "tried"), [(4, [4]), (2, [4, 3, 2]), (0, [4, 3, 2, 1])])
def test_a_launch_that_lacks_room_is_tried_with_fewer_stages(deepest, tried, triton_device, monkeypatch):
    from triton import OutOfResources

    from popcorn.backends.popcorn.norm_kernels import backward

    depths = []

    def launch(*arguments, num_warps):
        depths.append(arguments[-1])
        if arguments[-1] > deepest:
            raise OutOfResources(arguments[-1], deepest, "shared memory")

    monkeypatch.setattr(backward, "jit", {(1,): launch})
    with contextlib.nullcontext() if deepest else pytest.raises(OutOfResources):
        backward._launch_what_fits(1, 8, "a tensor", 4)
    assert depths == tried


def test_a_label_out_of_range_gives_nan_and_reads_nothing(triton_device):
    logits, labels = torch.zeros(3, 8, device=triton_device), torch.tensor([0, 2**40, -1], device=triton_device)
    assert KERNELS["cross_entropy"](logits, labels, reduction="none", backend="popcorn").isnan().tolist() == [
        False,
        True,
        True,
    ]


def test_second_order_gradients_are_refused_and_not_dropped(triton_device):
    x = torch.randn(2, 8, device=triton_device, requires_grad=True)
    with pytest.raises(DispatchError, match="backend='torch'"):
        torch.autograd.grad(KERNELS["swiglu"](x, x, backend="popcorn").sum(), x, create_graph=True)


@pytest.mark.parametrize(("seq", "shared_kib"), [(100, 100), (300, 100), (300, 228)])
def test_experts_with_several_tiles_of_rows_and_columns(seq, shared_kib, triton_device, monkeypatch):
    monkeypatch.setattr("popcorn.backends.popcorn.grouped.capacity", lambda device: (2, shared_kib * 1024))
    op = KERNELS["momoe"]
    dims = {"batch": 1, "seq": seq, "hidden": 136, "experts": 3, "intermediate": 130, "top_k": 2}
    verdict = verdict_on(op, usual_case(op.spec, dims, "bfloat16", True), triton_device, thorough=False)
    assert verdict.status == "pass", verdict.reason
