"""What a patched model announces for its checks on first use, against what it then calls; and `tune` of a trainer."""

import random

import peft
import pytest
import torch
import transformers
from tiny import CONFIGS, batch, build, padded

import popcorn
from popcorn import KERNELS
from popcorn.call.chooser import current_criteria
from popcorn.call.first_use import Call, first_use

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def check_of(op, case):
    spec = KERNELS[op].spec
    return op, spec.kind(case), *spec.fixed_dims(case.dims).items()


@pytest.mark.parametrize(
    ("weights", "autocast", "dropout"),
    [
        (torch.bfloat16, False, None),
        (torch.float32, True, None),
        (torch.bfloat16, True, 0.0),
        (torch.bfloat16, False, 0.1),
    ],
)
def test_every_call_of_a_training_step_is_foreseen(weights, autocast, dropout):
    patched = model = build().to(weights).train()
    popcorn.patch(patched)
    if dropout is not None:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=dropout, target_modules="all-linear"))
        model.enable_input_require_grads()
    with torch.autocast("cpu", enabled=autocast):
        with popcorn.trace(quiet=True) as traced:
            model(**padded()), model(**batch())
        first = Call(*traced.cases[0][:2], torch.device("cpu"), current_criteria())
        foreseen = {check_of(*call[:2]) for call in first_use.forecasts[patched](patched, first)}
    called = {check_of(*item[:2]) for item in traced.cases}
    assert called <= foreseen and len(foreseen) <= len(called) + 3
    popcorn.unpatch(model)
    assert not first_use.forecasts


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_the_report_and_the_forecast_know_the_models_own_options(family, monkeypatch):
    monkeypatch.setitem(CONFIGS, "gpt_oss", {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2})
    model = build(family, attn_implementation="eager")
    report = popcorn.patch(model)
    with popcorn.trace(quiet=True) as traced:
        model(**padded())
    first = Call(*traced.cases[0][:2], torch.device("cpu"), current_criteria())
    foreseen = {check_of(*call[:2]) for call in first_use.forecasts[model](model, first)}
    attention = [item[:2] for item in traced.cases if item.op == "attn_varlen"]
    assert attention and {check_of(*each) for each in attention} <= foreseen
    for op, case in (item[:2] for item in traced.cases if item.op in report.options):
        called = case.options | {name: name in case.dtypes for name in ("sinks", "gate_up_bias", "down_bias")}
        assert report.options[op].items() <= called.items()


def test_the_gate_that_the_backward_computes_again_is_foreseen(monkeypatch):
    monkeypatch.setattr("popcorn.hf.mlp.FEWEST_RECOMPUTED_ELEMENTS", 1)
    model = build().train()
    popcorn.patch(model)
    with popcorn.trace(quiet=True) as traced:
        model(**padded()).loss.backward()
    first = Call(*traced.cases[0][:2], torch.device("cpu"), current_criteria())
    foreseen = {check_of(*call[:2]) for call in first_use.forecasts[model](model, first)}
    again = {check_of(*item[:2]) for item in traced.cases if not item.case.grad}
    assert again and again <= foreseen


@pytest.fixture
def tuned(monkeypatch):
    """The cases that `tune` would measure, by op and grad mode."""
    found = set()

    def measure(items, *rest):
        found.update((item.op, bool(item.case.grad)) for item in items)
        return [], []

    monkeypatch.setattr("popcorn.bench.tune._in_workers", lambda *args: [])
    monkeypatch.setattr("popcorn.bench.tune._in_this_process", measure)
    return found


def test_tuning_a_model_covers_both_modes_and_leaves_it_as_it_was(tuned):
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.RMSNorm(8)).eval()
    popcorn.patch(model)
    x = torch.randn(4, 8)
    before, state = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    popcorn.tune(model, x)
    assert tuned == {("rms_norm", True), ("rms_norm", False)} and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before)
    assert not any(each.training for each in model.modules()) and all(each.grad is None for each in model.parameters())


def trainer_of(folder, data=None):
    rows = [{"input_ids": row, "labels": row} for row in batch(12)["input_ids"]]
    settings = {
        "use_cpu": True,
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "report_to": [],
        "save_strategy": "no",
    }
    model = build(attention_dropout=0.1)
    popcorn.patch(model)
    arguments = transformers.TrainingArguments(str(folder), disable_tqdm=True, **settings)
    return transformers.Trainer(model, arguments, train_dataset=data or rows, eval_dataset=rows)


def test_a_tuned_trainer_trains_to_the_same_weights(tuned, tmp_path):
    (plain := trainer_of(tmp_path)).train()
    trainer = trainer_of(tmp_path)
    state = random.getstate()
    popcorn.tune(trainer)
    assert {("linear_cross_entropy", True), ("swiglu", True), ("swiglu", False)} <= tuned
    assert trainer.optimizer is None and random.getstate() == state
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_what_tune_refuses(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            raise AssertionError("it was read")

    for arguments, words in [
        ((trainer_of(tmp_path, Stream()),), "might use it up"),
        ((build(),), "a model and a batch"),
        ((build(), batch()), "call popcorn.patch on it first"),
        ((lambda: None, batch()), "a batch goes with a model"),
    ]:
        with pytest.raises(popcorn.DispatchError, match=words):
            popcorn.tune(*arguments)
