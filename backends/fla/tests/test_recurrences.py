"""The adapters of the recurrences and of the short convolution, on FLA's real kernels."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, ArgumentError, DispatchError
from popcorn.backends import fla as offered
from popcorn.declare.manifest import FORWARD_ONLY
from popcorn.declare.samples import draw

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore:Triton is not supported", "ignore::popcorn.UnvalidatedWarning"
)
FUSED = "fla:recurrent"
BACKWARD = {
    (each.op, FUSED if each.variant else "fla"): FORWARD_ONLY not in each.limits
    for each in offered.MANIFEST.adapters
    if each.entry.startswith(("recurrences_", "convolution"))
}
STATES = ("initial_state", "initial_key_sum")
STATEFUL = dict.fromkeys((*STATES, "output_final_state", "bias"), True) | {"num_householder": 2, "activation": "silu"}
# These decay differently in each head. For the rest, a second head would double the interpreter's time.
BY_HEAD = ("retention", "lightning_attn")


@pytest.fixture(autouse=True)
def late_gather(triton_device, monkeypatch):
    """FLA takes `tl.gather` at import, before the interpreter replaces it."""
    if triton_device.type == "cpu":
        import triton.language as tl
        from fla.ops.generalized_delta_rule.dplr import chunk_A_bwd, chunk_A_fwd

        for module in (chunk_A_fwd, chunk_A_bwd):
            monkeypatch.setattr(module, "gather", lambda *given, **named: tl.gather(*given, **named))


def case_for(name, backend, batch=1, seq=None, **changes):
    seq = seq or (5 if backend == FUSED else 67)
    dims = {"batch": batch, "seq": seq, "heads": 1 + (name in BY_HEAD), "boundaries": 3}
    dims["value_heads"] = dims["heads"]
    # A GPU's chunked backward reads out of bounds at narrower heads.
    key_dim, value_dim = (64, 32) if torch.cuda.is_available() else (16, 12)
    dims |= {"key_dim": key_dim, "value_dim": value_dim, "hidden": 24, "channels": 24}
    return small_case(name, dims, grad=BACKWARD[name, backend], **changes)


def as_models_call(case):
    dtypes = dict.fromkeys(("g", "gv", "w", "beta", *STATES), "float32") | {"cu_seqlens": "int32"}
    return case._replace(dtypes={key: dtypes.get(key, dtype) for key, dtype in case.dtypes.items()})


@pytest.mark.parametrize(("name", "backend"), BACKWARD)
def test_with_default_arguments(name, backend, triton_device):
    assert_passes(name, backend, case_for(name, backend), triton_device)


@pytest.mark.parametrize(("name", "backend"), BACKWARD)
def test_packed_with_states_and_float32_gates(name, backend, triton_device):
    packed = (name, backend) != ("hgrn", "fla")
    case = case_for(name, backend, seq=9, cu_seqlens=packed, softmax_scale=0.3, **STATEFUL)
    assert_passes(name, backend, as_models_call(case), triton_device)


@pytest.mark.parametrize(
    ("name", "backend", "changes"),
    [
        ("linear_attn", "fla", {"normalize": False, **STATEFUL}),
        ("linear_attn", FUSED, {"output_final_state": True}),
        ("delta_rule", FUSED, {"softmax_scale": -0.5}),
        ("iplr_delta_rule", FUSED, {"initial_state": False, "output_final_state": False}),
        ("causal_conv1d", "fla", STATEFUL | {"activation": "swish"}),
    ],
)
def test_other_options(name, backend, changes, triton_device):
    assert_passes(name, backend, case_for(name, backend, batch=2, seq=2, **changes), triton_device)


@pytest.mark.parametrize("name", ["gated_delta_rule", "linear_attn", "hgrn", "causal_conv1d"])
def test_a_chunked_prefill_then_single_steps_equal_one_long_call(name, triton_device):
    op = KERNELS[name]
    given = draw(op.spec, case_for(name, "fla", seq=8, output_final_state=True), triton_device)
    stepper = FUSED if (name, FUSED) in BACKWARD else "fla"
    outputs, carried = [], {}
    for backend, tokens in (("fla", slice(6)), (stepper, slice(6, 7)), (stepper, slice(7, 8))):
        part = {key: value[:, tokens] for key, value in given.items() if torch.is_tensor(value) and value.dim() > 2}
        output, *states = op(**given | part | carried, backend=backend)
        outputs.append(output)
        carried = dict(zip(STATES, states, strict=False))
    for got, expected in zip((torch.cat(outputs, 1), *states), op.reference(**given), strict=True):
        assert (got - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(("name", "backend"), [("gla", FUSED), ("hgrn", FUSED), ("causal_conv1d", "fla")])
def test_boundaries_that_turn_wrong_in_place_never_reach_a_kernel(name, backend, triton_device):
    given = draw(KERNELS[name].spec, case_for(name, backend, seq=4, cu_seqlens=True), triton_device)
    KERNELS[name](**given, backend=backend)
    given["cu_seqlens"][-1] += 1
    with pytest.raises(ArgumentError, match=r"cu_seqlens.*rise from 0 to 4"):
        KERNELS[name](**given, backend=backend)


@pytest.mark.parametrize(
    ("name", "gate", "changes", "idle"),
    [
        ("gated_oja_rule", "gv", {}, [0, 2]),
        ("gated_delta_product", "g", {"num_householder": 2}, [0, 2]),
        ("rwkv7", "w", {}, [0, 2]),
        ("rwkv6", "w", {}, [0, 1, 2, 5]),
        ("rwkv6", "w", {"initial_state": True}, [1, 5]),
        ("rwkv6", "w", {"output_final_state": True}, [0, 2]),
    ],
)
def test_only_an_idle_gate_has_no_gradient(name, gate, changes, idle, triton_device):
    given = draw(KERNELS[name].spec, case_for(name, "fla", seq=6, **changes), triton_device)
    given["cu_seqlens"] = torch.tensor([0, 2, 2, 6, 6], device=triton_device)
    if given["initial_state"] is not None:
        given["initial_state"] = given["initial_state"].repeat(4, 1, 1, 1)
    results = KERNELS[name](**given | {gate: given[gate].requires_grad_()}, backend="fla")
    sum(result.square().sum() for result in results).backward()
    assert [token for token in range(6) if not given[gate].grad[0, token].any()] == idle


@pytest.mark.parametrize("backend", ["fla", FUSED])
def test_grouped_value_heads_with_the_norm_inside_and_a_negative_scale(backend, triton_device):
    case = case_for("gated_delta_rule", backend, seq=3, normalize_qk=True, softmax_scale=-0.5)
    assert_passes("gated_delta_rule", backend, case._replace(dims=case.dims | {"value_heads": 2}), triton_device)


def test_only_a_direct_call_is_handed_to_another_installed_library(triton_device, monkeypatch):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.gated_delta_rule.backends.flash_qla import FlashQLABackend

    monkeypatch.setattr(FlashQLABackend, "is_available", lambda backend: True)
    monkeypatch.setattr(FlashQLABackend, "verify", lambda *given, **named: (True, None))
    monkeypatch.setattr(FlashQLABackend, "chunk_gated_delta_rule", lambda *given, **named: "handed on")
    case = case_for("gated_delta_rule", "fla", seq=2)._replace(grad=())
    assert_passes("gated_delta_rule", "fla", case, triton_device)
    given = draw(KERNELS["gated_delta_rule"].spec, case, triton_device)
    assert chunk_gated_delta_rule(*(given[name] for name in ("q", "k", "v", "g", "beta"))) == "handed on"


def test_second_order_gradients_are_refused(triton_device):
    given = draw(KERNELS["gla"].spec, case_for("gla", FUSED, seq=2, output_final_state=True), triton_device)
    k = given["k"].requires_grad_()
    for result in KERNELS["gla"](**given, backend=FUSED):
        with pytest.raises(DispatchError, match="second-order"):
            torch.autograd.grad(result.sum(), k, create_graph=True)


@pytest.mark.parametrize(
    ("major", "triton", "miscompiles"),
    [(9, "3.3.1", False), (9, "3.4.0", True), (9, "3.7.0+git1", True), (9, "3.7.1", False), (8, "3.6.0", False)],
)
def test_the_gpus_and_versions_that_miscompile(major, triton, miscompiles, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    monkeypatch.setattr(offered, "library_version", lambda names: triton)
    assert offered.gated_backward_miscompiles.__wrapped__() == miscompiles


@pytest.mark.parametrize("name", ["simple_gla", "comba", "gated_delta_rule", "delta_rule", "retention"])
def test_a_limit_refuses_just_the_backwards_that_fla_refuses_there(name, triton_device, monkeypatch):
    from fla.ops.common import chunk_o

    monkeypatch.setattr(chunk_o, "IS_NVIDIA_HOPPER", True)
    monkeypatch.setattr(chunk_o, "TRITON_ABOVE_3_7_1", False)
    monkeypatch.setattr(offered, "gated_backward_miscompiles", lambda: True)
    op, case = KERNELS[name], case_for(name, "fla", seq=2)
    impl, given = op.definition.named("fla"), draw(op.spec, case, triton_device)
    given["q"].requires_grad_()
    loss = op.spec.call(impl.load(), given).sum()
    assert impl.limit_refusals(case._replace(grad=())) == []
    if name in ("simple_gla", "comba"):
        with pytest.raises(RuntimeError, match="Hopper"):
            loss.backward()
        with pytest.raises(DispatchError, match=r"install Triton 3\.7\.1"):
            op(**given, backend="fla")
    else:
        loss.backward()
        assert impl.limit_refusals(case) == []
