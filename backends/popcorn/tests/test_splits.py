"""The kernels as compiled code calls them: through the custom ops, in two halves."""

import pytest
import torch
from offered import TRITON_OPS, distinct
from torch._subclasses.fake_tensor import FakeTensorMode

from popcorn import KERNELS
from popcorn.compile import boundary
from popcorn.compile.symbolic import SymbolicCall
from popcorn.declare.plan import check_cases, usual_case
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge


@pytest.fixture
def fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def crossing_for(op, arguments):
    mode = FakeTensorMode()
    fakes = {name: mode.from_tensor(v.detach()) if torch.is_tensor(v) else v for name, v in arguments.items()}
    for name, fake in fakes.items():
        if torch.is_tensor(fake):
            fake.requires_grad_(arguments[name].requires_grad)
    graph_call = SymbolicCall(op._router.chooser, fakes).graph_call(op.definition.named("popcorn"))[0]
    return graph_call, [arguments[name] for name in graph_call.dtypes]


def through_the_boundary(op):
    def call(*values):
        graph_call, tensors = crossing_for(op, dict(zip(op.spec.signature.parameters, values, strict=True)))
        outputs = boundary.forward(tensors, graph_call.text())[: graph_call.outputs]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return call


def small_cases(op):
    cases = [
        item.case for item in check_cases(op.spec, "cuda") if item.case.grad and max(item.case.dims.values()) < 400
    ]
    by_kind = {op.spec.kind(case): case for case in reversed(cases)}
    return distinct(op.spec, reversed(by_kind.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", TRITON_OPS)
def test_the_judge_passes_the_halves_at_every_dtype_and_option(name, triton_device):
    op = KERNELS[name]
    verdicts = [
        (
            case,
            judge(op.spec, through_the_boundary(op), case, draw(op.spec, case, triton_device), triton_device, not at),
        )
        for at, case in enumerate(small_cases(op))
    ]
    assert len(verdicts) > 2 and [f"{case}: {v.reason}" for case, v in verdicts if v.status != "pass"] == []


@pytest.mark.parametrize("name", TRITON_OPS)
def test_opcheck_passes_and_the_backward_runs_no_forward(name, triton_device, monkeypatch):
    op = KERNELS[name]
    case = next(case for case in small_cases(op) if case.dtype_label() == "fp32")
    arguments = draw(op.spec, case, triton_device)
    for leaf in case.grad:
        arguments[leaf].requires_grad_()
    graph_call, tensors = crossing_for(op, arguments)
    torch.library.opcheck(boundary.forward, (tensors, graph_call.text()))

    outputs, seen, real = boundary.forward(tensors, graph_call.text())[: graph_call.outputs], [], boundary.backward
    monkeypatch.setattr(boundary, "backward", lambda *args: seen.append(args) or real(*args))
    monkeypatch.setattr(op.definition.named("popcorn"), "load", lambda: pytest.fail("the forward was run again"))
    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
    assert all(arguments[leaf].grad is not None for leaf in case.grad)
    for saved, upstream, *rest in seen:
        torch.library.opcheck(real, ([tensor.detach() for tensor in saved], upstream, *rest))


@pytest.mark.parametrize("name", TRITON_OPS)
def test_no_residual_holds_unwritten_memory(name, triton_device, fresh_memory_is_nan):
    op = KERNELS[name]
    for case in (case for case in small_cases(op) if case.dtype_label() == "bf16"):
        arguments = draw(op.spec, case, triton_device)
        residuals = op.definition.named("popcorn").load_split().forward(arguments, case.grad)[1]
        assert not any(residual.isnan().any() for residual in residuals), case


def test_a_head_in_many_chunks_keeps_its_residuals_dtype(triton_device, monkeypatch):
    monkeypatch.setattr("popcorn.backends.popcorn.linear_loss.CHUNK_BYTES", 1)
    monkeypatch.setattr("popcorn.backends.popcorn.linear_loss.MOST_BFLOAT16_CHUNKS", 1)
    op = KERNELS["linear_cross_entropy"]
    case = usual_case(op.spec, {"...": 260, "hidden": 8, "vocab": 19}, "bfloat16", True, {"bias": True})
    arguments = draw(op.spec, case, triton_device)
    assert judge(op.spec, through_the_boundary(op), case, arguments, triton_device, False).status == "pass"
    arguments["weight"].requires_grad_()
    graph_call, tensors = crossing_for(op, arguments)
    torch.library.opcheck(boundary.forward, (tensors, graph_call.text()), test_utils="test_faketensor")
