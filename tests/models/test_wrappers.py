"""Patching and unpatching a model that something else has wrapped."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from tiny import assert_alike, batch, build, step

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


@pytest.fixture(autouse=True)
def fresh_state():
    # accelerate keeps one precision for the whole process.
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.compiler.reset()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def prepared(model):
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


def released(model):
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").unwrap_model(model, keep_fp32_wrapper=False)


def hooked(model):
    for module in model.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    return model


def unhooked(model):
    return remove_hook_from_module(model, recurse=True)


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


def compiled(model):
    return torch.compile(model, backend="eager")


def compiled_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def wrap(model, wrappers):
    torch.manual_seed(1)
    for wrapper in wrappers:
        model = wrapper(model)
    return model


def dispatched(model):
    with popcorn.trace(quiet=True) as trace:
        model(**batch())
    return set(trace.choices)


def precision(model):
    """Logits that were computed under autocast are float32 again, but hold only bfloat16's values."""
    logits = model(batch()["input_ids"]).logits
    return logits.dtype, torch.equal(logits, logits.bfloat16().float())


def assert_unpatched(model, stock):
    assert not dispatched(model)
    assert_alike(step(model, batch()), step(stock, batch()), tolerance=0)


@pytest.mark.parametrize("first", ["patch", "wrap"])
@pytest.mark.parametrize(
    "wrappers",
    [
        [prepared],
        [prepared, prepared],
        [prepared, released],
        [prepared, copy.deepcopy],
        [prepared, hooked],
        [hooked, prepared],
        [hooked, unhooked],
        [adapted, prepared],
        [prepared, adapted],
    ],
    ids=lambda wrappers: "-".join(wrapper.__name__ for wrapper in wrappers),
)
def test_patch_and_unpatch_reach_through_a_wrapper_and_keep_it(wrappers, first):
    stock, model = wrap(build(), wrappers), build()
    if first == "patch":
        popcorn.patch(model)
    model = wrap(model, wrappers)
    for needs_patch in (first == "wrap", True):
        if needs_patch:
            assert "not transformers' own" not in repr(popcorn.patch(model))
        assert {"rope", "cross_entropy"} <= {name.removeprefix("linear_") for name in dispatched(model)}
        assert precision(model) == precision(stock)
        popcorn.unpatch(model)
        assert_unpatched(model, stock)


def test_after_a_trainer_in_bf16(tmp_path):
    model, data = build(), [{name: rows[0] for name, rows in batch().items()}]
    popcorn.patch(model)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, bf16=True, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=data).train()
    twin, stock = copy.deepcopy(model), prepared(build(use_cache=False))
    stock.load_state_dict(model.state_dict())
    popcorn.patch(model, linear_cross_entropy=False)
    assert "cross_entropy" in dispatched(model)
    popcorn.unpatch(model)
    assert_unpatched(model, stock)
    assert precision(model) == (torch.float32, True)
    assert "linear_cross_entropy" in dispatched(twin)


@pytest.mark.parametrize("wrapper", [compiled, compiled_forward])
def test_a_compiled_model_follows_patch_and_unpatch(wrapper):
    model = wrapper(build(num_hidden_layers=1, use_cache=False))
    assert model(**batch()).logits is not None
    assert not popcorn.patch(model).left
    assert model(**batch()).logits is None
    popcorn.unpatch(model)
    assert model(**batch()).logits is not None


def test_unpatch_reaches_a_forward_that_an_unknown_wrapper_holds():
    stock, model = build(), build()
    popcorn.patch(model)
    for module in model.modules():
        module.forward = lambda *args, inner=module.forward, **kwargs: inner(*args, **kwargs)
    assert "rope" in dispatched(model)
    popcorn.unpatch(model)
    assert_unpatched(model, stock)
    assert not popcorn.patch(model).replaced and not dispatched(model)
