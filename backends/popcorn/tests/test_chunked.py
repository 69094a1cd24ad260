"""The chunked recurrences, which need neither a GPU nor Triton."""

import pytest
import torch
from judging import assert_passes, small_case
from torch.utils._python_dispatch import TorchDispatchMode

from popcorn import KERNELS, ArgumentError, DispatchError
from popcorn.backends.popcorn.chunked import ADAPTERS, layout, scan
from popcorn.declare.samples import draw
from popcorn.evidence.environment import default_device
from popcorn.measure.trial import random_like

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
DEVICE = default_device()
OPS = [adapter.op for adapter in ADAPTERS]
GATED = [name for name in OPS if name != "delta_rule"]
STATES = {"initial_state": True, "output_final_state": True}
NARROW = {"heads": 2, "key_dim": 5, "value_dim": 7}


@pytest.fixture
def short_chunks(monkeypatch):
    """Several chunks, and several groups of them, within a length that the reference walks quickly."""
    monkeypatch.setattr(layout, "LARGEST_CHUNK", 4)
    for name in ("CPU_ELEMENTS", "GPU_ELEMENTS"):
        monkeypatch.setattr(scan, name, 4 * 4 * NARROW["heads"] * NARROW["key_dim"])


def arguments_for(name, batch, seq, **changes):
    case = small_case(name, NARROW | {"batch": batch, "seq": seq, "boundaries": 7}, "float32", **changes)
    return draw(KERNELS[name].spec, case, DEVICE)


def with_gradients(name, arguments, backend, dtype):
    floats = {
        key: value.to(dtype, copy=True).requires_grad_()
        for key, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    output, state = KERNELS[name](**arguments | floats, backend=backend)
    upstream = [random_like(each.float(), seed).to(dtype) for seed, each in enumerate((output, state))]
    gradients = torch.autograd.grad((output, state), [*floats.values()], upstream)
    return {"output": output, "state": state, **dict(zip(floats, gradients, strict=True))}


def assert_near_float64(name, arguments):
    got = with_gradients(name, arguments, "popcorn", torch.float32)
    truths = with_gradients(name, arguments, "torch", torch.float64)
    for key, truth in truths.items():
        assert (got[key] - truth).abs().max() <= 2e-5 * truth.abs().max() + 1e-37, key
    return got, truths


@pytest.mark.parametrize(("name", "packed"), list(zip(OPS, (False, True, False, False, True), strict=True)))
def test_every_hazard(name, packed, short_chunks):
    case = small_case(name, NARROW | {"batch": 2, "seq": 9 - 3 * packed}, cu_seqlens=packed, **STATES)
    assert_passes(name, "popcorn", case, DEVICE, thorough=True)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("seq", "dtype"), [(1, "float32"), (3, "float16"), (70, "float32")])
def test_without_states(name, seq, dtype):
    assert_passes(name, "popcorn", small_case(name, NARROW | {"batch": 2, "seq": seq}, dtype), DEVICE)


@pytest.mark.parametrize("name", OPS)
def test_packed_sequences_of_any_lengths_in_any_order(name, short_chunks):
    edges = torch.tensor([0, 0, 3, 20, 20, 24, 33], dtype=torch.int32, device=DEVICE)
    assert_near_float64(name, arguments_for(name, 1, 33, cu_seqlens=True, **STATES) | {"cu_seqlens": edges})


@pytest.mark.parametrize("name", GATED)
def test_a_long_sequence_under_strong_decay(name):
    arguments = arguments_for(name, 1, 600, **STATES)
    assert_near_float64(name, arguments | {"g": arguments["g"] * 16 - 20})


@pytest.mark.parametrize("name", GATED)
def test_gentle_gates_keep_their_precision_after_one_that_forgets_everything(name):
    arguments = arguments_for(name, 1, 100, **STATES)
    g = arguments["g"]
    g[:, 2::29], g[:, 70], g[:, 9::29] = -1e6, -torch.inf, -30
    got, truths = assert_near_float64(name, arguments)
    # A model multiplies a gate's gradient by the gate, so noise from the neighbours' would swamp it.
    assert not got["g"][g <= -1e6].any()
    tiny = truths["g"][:, 9::29]
    assert (got["g"][:, 9::29] - tiny).abs().max() < 1e-4 * tiny.abs().max()


@pytest.mark.parametrize("name", OPS)
def test_it_launches_a_small_part_of_what_the_token_loop_does(name):
    class Counter(TorchDispatchMode):
        launches = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.launches += not func.is_view
            return func(*args, **(kwargs or {}))

    def launches(seq, backend):
        arguments = arguments_for(name, 1, seq, **STATES)
        with Counter() as counter:
            with_gradients(name, arguments, backend, torch.float32)
        return counter.launches

    assert launches(2048, "popcorn") < launches(64, "torch")


def test_wrong_boundaries_are_refused():
    arguments = arguments_for("kda", 1, 9) | {"cu_seqlens": torch.tensor([0, 6, 4, 9], device=DEVICE)}
    with pytest.raises(ArgumentError, match=r"cu_seqlens.*rise from 0 to 9"):
        KERNELS["kda"](**arguments, backend="popcorn")


def test_a_gate_for_each_feature_refuses_second_order_gradients():
    arguments = arguments_for("gla", 1, 9)
    output = KERNELS["gla"](**arguments | {"q": (q := arguments["q"].requires_grad_())}, backend="popcorn")
    with pytest.raises(DispatchError, match="second-order"):
        torch.autograd.grad(output.sum(), q, create_graph=True)
