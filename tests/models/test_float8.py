"""`patch(model, float8=True)`, on the references and on the interpreted kernels."""

import contextlib
import copy
import io
import pickle

import peft
import pytest
import tiny
import torch
from ranks import float8_kernels_main
from tiny import FLOAT8_OPS, assert_alike, batch, padded, step

import popcorn
from popcorn.call.first_use import Call, first_use
from popcorn.declare.plan import usual_case
from popcorn.hf import float8
from popcorn.kernels import _float8_weights
from popcorn.selection.objective import Criteria

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning", "ignore::UserWarning:peft")

FUSED = {"float8_qkv": 2, "float8_linear": 2, "float8_mlp": 2, "float8_norm": 4}


def build(kind="llama", **changes):
    return tiny.build(kind, **{"initializer_range": 0.05} | changes).bfloat16()


def pair(kind="llama", **changes):
    stock = build(kind, **changes)
    patched = copy.deepcopy(stock)
    popcorn.patch(patched, float8=True)
    return stock, patched


@contextlib.contextmanager
def calls(backend="torch"):
    """Yields how often each float8 op was asked for, once the block has ended."""
    counts = {}
    with contextlib.ExitStack() as stack, popcorn.trace(quiet=True) as trace:
        for name in FLOAT8_OPS:
            stack.enter_context(popcorn.KERNELS[name][backend])
        yield counts
    counts |= {name: trace.choices[name].total() for name in FLOAT8_OPS if name in trace.choices}


def assert_within_rounding(found, expected):
    """Through two layers, float8 leaves a tenth or two in a gradient, but hardly any of it along the truth."""
    assert_alike(found, expected, 0.35)
    pairs = [(found[name].float(), true.float()) for name, true in expected.items() if name != "loss"]
    assert abs(sum((a * b).sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs) - 1) < 0.03
    assert abs(found["loss"] / expected["loss"] - 1) < 0.01


@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("qwen2", FUSED),
        ("phi3", {"float8_linear": 8, "float8_norm": 4}),
        *(pytest.param(kind, FUSED, marks=pytest.mark.slow) for kind in ("qwen3", "gemma2")),
    ],
)
def test_a_step_is_within_rounding_of_bf16s(kind, counts):
    stock, patched = pair(kind)
    with calls() as ran:
        found = step(patched, batch())
    assert ran == counts
    assert_within_rounding(found, step(stock, batch()))


def test_the_kernels_train_a_flat_batch_and_follow_a_fused_optimiser():
    stock, patched = pair(num_hidden_layers=1)
    optimizer = torch.optim.AdamW(patched.parameters(), lr=0.05, fused=True)
    with calls("popcorn:triton"), popcorn.trace(quiet=True) as trace:
        assert_within_rounding(step(patched, padded()), step(stock, padded()))
        optimizer.step()
        assert copy.deepcopy(patched)(**padded()).loss == patched(**padded()).loss
    assert "attn_varlen" in trace.choices
    weight = patched.model.layers[0].mlp.up_proj.weight
    assert _float8_weights._KEPT[weight.untyped_storage()]
    popcorn.unpatch(patched)
    assert weight.untyped_storage() not in _float8_weights._KEPT


@pytest.mark.parametrize("backend", ["torch", pytest.param("popcorn:triton", marks=pytest.mark.slow)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_nothing(reentrant, backend):
    _, patched = pair(num_hidden_layers=1)
    with calls(backend):
        expected = step(patched, batch())
        patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_alike(step(patched, batch()), expected, 0)


@pytest.mark.parametrize("order", ["adapters first", "patch first"])
def test_lora_runs_its_frozen_weights_in_float8(order):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=4, lora_alpha=2, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config).train()

    stock, patched = pair()
    stock, patched = adapted(stock), adapted(patched)
    if order == "adapters first":
        report = popcorn.patch(patched := copy.deepcopy(stock), float8=True)
        assert len(report.replaced["float8"]) == 14 and "lora" not in report.left
    with calls() as ran:
        found = step(patched, batch())
    assert ran == {"float8_linear": 14, "float8_norm": 4}
    assert_within_rounding(found, step(stock, batch()))


def test_float32_weights_need_autocast_and_keep_their_dtype():
    stock, patched = (each.float() for each in pair())
    with pytest.raises(popcorn.PopcornError, match="bfloat16 weights or bfloat16 autocast"):
        step(patched, batch())
    assert_within_rounding(*(step(each, batch(), lambda: torch.autocast("cpu")) for each in (patched, stock)))


def test_it_runs_only_if_asked_for_and_only_in_training():
    stock, patched = pair()
    assert "float8" not in repr(popcorn.patch(stock))
    with popcorn.trace(quiet=True) as trace:
        step(stock, batch())
        with torch.no_grad():
            assert torch.equal(*(each.eval()(batch()["input_ids"]).logits for each in (stock, patched)))
        popcorn.patch(patched.train())
        step(patched, batch())
    assert trace.choices.keys().isdisjoint(FLOAT8_OPS)


def test_checkpoints_and_pickles_hold_nothing_new_and_unpatching_leaves_nothing():
    stock, patched = pair()
    expected, files = step(patched, batch()), [io.BytesIO(), io.BytesIO()]
    for model, file in zip((stock, patched), files, strict=True):
        torch.save(model.state_dict(), file)
    assert len(files[0].getvalue()) == len(files[1].getvalue())
    assert_alike(step(pickle.loads(pickle.dumps(patched)), batch()), expected, 0)
    popcorn.unpatch(patched)
    assert [*map(type, patched.modules())] == [*map(type, stock.modules())]


def test_a_hook_still_sees_its_layer_and_odd_widths_are_left_with_the_reason():
    model, seen = build(intermediate_size=40), []
    report = popcorn.patch(model, float8=True)
    assert len(report.replaced["float8"]) == 8 and set(report.left["float8"].values()) == {
        "16 does not divide its widths"
    }
    model.model.layers[0].self_attn.k_proj.register_forward_hook(lambda *given: seen.append(1))
    with calls() as ran:
        step(model, batch())
    assert seen == [1] and ran == {"float8_linear": 5, "float8_qkv": 1, "float8_norm": 2}


def test_the_forecast_names_the_calls_of_a_step():
    _, model = pair()
    op, cpu = popcorn.KERNELS["rms_norm"], torch.device("cpu")
    first = Call(op.name, usual_case(op.spec, {"...": 14, "normalized_shape": 32}, "bfloat16", True), cpu, Criteria())
    foreseen = {(each.op, len(each.case.dtypes)) for each in first_use.forecasts[model](model, first)}
    wanted = {("float8_qkv", 4), ("float8_linear", 2), ("float8_mlp", 4), ("float8_norm", 2), ("float8_norm", 3)}
    assert {each for each in foreseen if each[0] in FLOAT8_OPS} == wanted


def test_a_gpu_without_float8_is_refused_before_anything_changes(monkeypatch):
    model = build()
    monkeypatch.setattr("popcorn.hf.outlook.default_device", lambda: torch.device("cuda", 7))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(popcorn.PopcornError, match=r"capability 8\.9 or later.* is NVIDIA A100"):
        popcorn.patch(model, float8=True)
    assert not any(map(float8.is_float8, model.modules()))


@pytest.mark.slow
def test_the_kernels_under_fsdp2(tmp_path, monkeypatch):
    """test_training.py does the same with the references."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(float8_kernels_main, args=(tmp_path,), nprocs=2)
