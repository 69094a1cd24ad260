"""What only a GPU shows: the lean launch path, repeatable bits, no waiting, graphs."""

import pytest
import torch
from offered import TRITON_OPS

from popcorn import KERNELS
from popcorn.declare.plan import dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge
from popcorn.measure.timer import Step
from popcorn.measure.trial import as_outputs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)


def results(step):
    outputs = as_outputs(step.forward())
    return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, step.leaves, step.upstream)]


def training_step(name, tokens):
    op = KERNELS[name]
    case = usual_case(op.spec, dims_for(op.spec, tokens, op.spec.sizes.models[:2][-1]), "bfloat16", grad=True)
    return Step(op.spec, op["popcorn"], case, draw(op.spec, case, GPU))


@pytest.mark.parametrize("name", TRITON_OPS)
def test_kept_launches_give_the_first_launchs_bits_without_waiting_or_binding(name, monkeypatch):
    from popcorn.backends.popcorn import launch

    step = training_step(name, 3000)
    first = results(step)
    if launch._CONVENTION:
        monkeypatch.setattr("triton.runtime.jit.JITFunction.run", lambda *args, **kwargs: pytest.fail("bound again"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = [results(step) for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(one, other) for run in again for one, other in zip(first, run, strict=True))


@pytest.mark.parametrize("name", ["rms_norm", "swiglu", "rope", "cross_entropy"])
def test_alignments_strides_and_streams_each_get_their_own_variant(name):
    op = KERNELS[name]
    fixed = {"normalized_shape": 256, "hidden": 256, "vocab": 256, "q_heads": 4, "kv_heads": 2, "head_dim": 64}
    case = usual_case(op.spec, dims_for(op.spec, 39, fixed), "bfloat16", grad=True)
    verdict = judge(op.spec, op["popcorn"], case, draw(op.spec, case, GPU), GPU, thorough=True)
    assert verdict.status == "pass", verdict.reason


def test_a_count_past_32_bits_is_not_launched_as_a_small_one():
    small = torch.ones(1024, dtype=torch.bfloat16, device=GPU)
    expected = KERNELS["swiglu"](small, small, backend="popcorn")
    large = small.repeat(2**21 + 1)
    assert torch.equal(KERNELS["swiglu"](large, large, backend="popcorn")[-1024:], expected)


def test_an_unknown_triton_release_launches_the_ordinary_way(monkeypatch):
    from popcorn.backends.popcorn import launch, softmax

    monkeypatch.setattr(launch, "_CONVENTION", None)
    x = torch.randn(3, 77, device=GPU)
    for _ in range(2):
        torch.testing.assert_close(softmax.softmax(x), x.softmax(-1))
    assert not softmax.plan_for(x.numel(), 77, 77, False, 0)[0]


def gated_norm_verdict():
    op = KERNELS["rms_norm_gated"]
    case = usual_case(op.spec, {"...": 4096, "hidden": 5120}, "bfloat16", True, {"bias": True})
    case = case._replace(dtypes=case.dtypes | {"weight": "float32", "bias": "float32"})
    return judge(op.spec, op["popcorn"], case, draw(op.spec, case, GPU), GPU, thorough=False)


def test_a_wide_gated_norm_with_float32_parameters_launches_its_backward():
    verdict = gated_norm_verdict()
    assert verdict.status == "pass", verdict.reason


def test_a_pipeline_that_is_planned_too_deep_is_launched_shallower(monkeypatch):
    from popcorn.backends.popcorn import configs, norm

    monkeypatch.setattr(configs, "capacity", lambda device: (132, 2**30))
    monkeypatch.setattr(norm, "backward_plans", norm.backward_plans.__wrapped__)
    verdict = gated_norm_verdict()
    assert verdict.status == "pass", verdict.reason


def test_a_captured_call_replays_on_new_values():
    x, weight = torch.randn(8, 256, device=GPU), torch.randn(256, device=GPU)
    rms_norm, graph = KERNELS["rms_norm"], torch.cuda.CUDAGraph()
    rms_norm(x, weight, backend="popcorn")
    with torch.cuda.graph(graph):
        y = rms_norm(x, weight, backend="popcorn")
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, rms_norm.reference(x, weight))


def test_the_weight_gradient_stays_within_budget_over_many_chunks(monkeypatch):
    monkeypatch.setattr("popcorn.backends.popcorn.linear_loss.CHUNK_BYTES", 1)
    op = KERNELS["linear_cross_entropy"]
    case = usual_case(op.spec, {"...": 100 * 256, "hidden": 256, "vocab": 1031}, "bfloat16", grad=True)
    verdict = judge(op.spec, op["popcorn"], case, draw(op.spec, case, GPU), GPU, thorough=False)
    assert verdict.status == "pass", verdict.reason
