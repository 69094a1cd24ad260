"""TRL's own trainers, patched against unpatched. It also runs on TRL 0.29 and 1.0, whose trainers read logits."""

import copy
import math
import pickle

import datasets
import peft
import pytest
import recorder
import tokenizers
import torch
import transformers
import trl
from tiny import SHAPE, assert_alike, batch, build

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
READS_LOGITS = trl.__version__.startswith(("0.29.", "1.0."))
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(SHAPE["vocab_size"] - 3))]
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
datasets.disable_progress_bars()


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")


def texts(*columns):
    draws = torch.Generator().manual_seed(0)

    def text():
        length = int(torch.randint(2, 8, (), generator=draws))
        return "".join(f" {WORDS[at]}" for at in torch.randint(3, len(WORDS), (length,), generator=draws))

    return datasets.Dataset.from_list([{column: text() for column in columns} for _ in range(8)])


def reward(completion_ids, **rest):
    return [float(sum(ids) % 7) for ids in completion_ids]


class Gradients(transformers.TrainerCallback):
    def __init__(self):
        self.seen = {}

    def on_pre_optimizer_step(self, args, state, control, model, **rest):
        found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        self.seen |= {f"{state.global_step} {name}": each.clone() for name, each in found.items()}


@pytest.fixture
def make(tmp_path):
    def trainer(method, early=False, kind="llama", lora=None, dtype=torch.float32, subclass=None, **settings):
        """With `early`, the model is patched before the trainer is built. TRL loads the reference model itself."""
        build(kind).to(dtype).save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        report = popcorn.patch(model) if early else None
        usual = {"use_cpu": True, "bf16": False, "max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1}
        usual |= {"optim": "sgd", "learning_rate": 0.05, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        more, columns = {}, {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[method]
        if method == "GRPO":
            more = {"reward_funcs": reward}
            usual |= {"num_generations": 2, "max_completion_length": 4, "temperature": 0.7, "beta": 0.1}
            # So that completions end at different lengths.
            usual |= {"generation_kwargs": {"sequence_bias": [[[2], 3.5]]}}
        if method == "DPO" and not lora:
            more = {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(tmp_path)}
        torch.manual_seed(0)
        made = (subclass or getattr(trl, f"{method}Trainer"))(
            model,
            args=getattr(trl, f"{method}Config")(str(tmp_path), **usual | settings),
            train_dataset=texts("prompt", *columns),
            eval_dataset=texts("prompt", *columns),
            processing_class=tokenizer(),
            peft_config=lora and peft.LoraConfig(**LORA | lora),
            **more,
        )
        made.report = report
        return made

    yield trainer
    # It would keep one test's precision for the next.
    transformers.training_args.AcceleratorState._reset_state(True)


def run(trainer):
    """Every logged number and every step's gradients, and the ops that ran."""
    trainer.add_callback(gradients := Gradients())
    torch.manual_seed(0)
    with popcorn.trace(quiet=True) as trace:
        trainer.train()
    logs = [(f"{at} {name}", value) for at, log in enumerate(trainer.state.log_history) for name, value in log.items()]
    timeless = {name: value for name, value in logs if "time" not in name and "second" not in name}
    return timeless, gradients.seen, {item.op for item in trace.cases}


def assert_trains_alike(patched, stock):
    (logs, gradients, ops), (expected_logs, expected_gradients, _) = run(patched), run(stock)
    assert logs == pytest.approx(expected_logs, rel=2e-4, abs=2e-5)
    assert all(each.any() for each in expected_gradients.values())
    assert_alike(gradients, expected_gradients, 5e-4)
    return ops


@pytest.mark.parametrize(
    ("method", "early", "settings"),
    [
        ("SFT", True, {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}),
        ("SFT", False, {"lora": {"modules_to_save": ["lm_head"]}, "padding_free": True, "max_length": None}),
        ("DPO", True, {"kind": "gemma2", "ld_alpha": 0.5}),
        ("DPO", False, {"lora": {"r": 3}}),
        ("GRPO", True, {"num_iterations": 2, "top_entropy_quantile": 0.7}),
        ("GRPO", False, {"kind": "qwen2", "lora": {"r": 3}}),
    ],
)
def test_losses_metrics_and_gradients_are_trls_own(make, method, early, settings):
    patched = make(method, early, **settings)
    report = patched.report or popcorn.patch(patched)
    ops = assert_trains_alike(patched, make(method, **settings))
    assert "linear_logprobs" in ops and report.replaced["linear_logprobs"] == [f"{method}Trainer"]
    assert "linear_cross_entropy" not in ops | report.replaced.keys() and "cross_entropy" not in report.replaced
    assert "attn_varlen" in ops or settings.get("kind") == "gemma2"


def test_grpo_samples_from_one_recorded_step_while_it_trains(make, monkeypatch):
    monkeypatch.setattr("popcorn.hf.decode.capture.Lane", recorder.Lane)
    monkeypatch.setattr(recorder.Lane, "events", [], raising=False)
    report = popcorn.patch(patched := make("GRPO", lora={"r": 3}, max_steps=3), cuda_graphs=True)
    assert_trains_alike(patched, make("GRPO", lora={"r": 3}, max_steps=3))
    assert "cuda_graphs" not in report.left and recorder.Lane.events.count("record") == 1


@pytest.mark.parametrize("method", ["SFT", "GRPO"])
def test_tuning_changes_neither_the_training_nor_its_metrics(make, method, monkeypatch):
    monkeypatch.setattr("popcorn.bench.tune._in_workers", lambda *args: [])
    monkeypatch.setattr("popcorn.bench.tune._in_this_process", lambda *args: ([], []))
    popcorn.patch((tuned := make(method)).model)
    choices = popcorn.tune(tuned).choices
    assert {bool(each.case.grad) for each in choices if each.op == "linear_logprobs"} == {True, False}
    assert_trains_alike(tuned, make(method, early=True))


@pytest.mark.parametrize(
    ("method", "settings"), [("DPO", {"use_weighting": True}), ("SFT", {"loss_type": "dft"})], ids=["wpo", "dft"]
)
def test_an_option_is_served_or_left_with_its_reason(make, method, settings):
    report = popcorn.patch(patched := make(method, **settings))
    ops = assert_trains_alike(patched, make(method, **settings))
    assert ("linear_logprobs" in ops) == ("linear_logprobs" in report.replaced) == (not READS_LOGITS)
    assert not READS_LOGITS or "needs the logits" in report.left["linear_logprobs"][f"{method}Trainer"]


def test_what_cannot_be_served_is_left_alone_and_says_so(make):
    with pytest.warns(UserWarning, match="the loss of GRPOTrainer is not fused"):
        patched = make("GRPO", True, cast_lm_head_to_fp32=True)
    assert "linear_logprobs" not in assert_trains_alike(patched, make("GRPO", cast_lm_head_to_fp32=True))
    assert not {"linear_logprobs", "linear_cross_entropy", "cross_entropy", "unpad"} & patched.report.replaced.keys()


def test_it_can_be_switched_off(make):
    report = popcorn.patch(patched := make("SFT"), linear_logprobs=False)
    assert "linear_logprobs" not in assert_trains_alike(patched, make("SFT"))
    assert report.left["linear_logprobs"] == {"SFTTrainer": "switched off"}


@pytest.mark.parametrize("patched", ["the model, before", "the model, after", "the trainer"])
def test_dpos_first_loss_is_ln_2_in_bf16(make, patched):
    trainer = make("DPO", patched == "the model, before", dtype=torch.bfloat16, bf16=True, max_steps=1)
    if patched != "the model, before":
        popcorn.patch(trainer if patched == "the trainer" else trainer.model)
    logs, _, ops = run(trainer)
    assert logs["0 loss"] == pytest.approx(math.log(2), abs=1e-6) and logs["0 rewards/margins"] == 0
    assert {"linear_logprobs", "attn_varlen"} <= ops


@pytest.mark.parametrize("whole", [True, False])
def test_unpatch_leaves_the_trainer_and_both_models_as_they_were(make, whole):
    trainer = make("DPO", bf16=True, max_steps=1)
    parts = (trainer, trainer.model, trainer.ref_model)
    before = [(type(part), set(vars(part))) for part in parts]
    popcorn.patch(trainer)
    popcorn.patch(trainer)
    assert type(trainer.ref_model) is not before[2][0]
    popcorn.unpatch(trainer if whole else trainer.model)
    assert [(type(part), set(vars(part))) for part in parts] == before
    assert run(trainer)[2] == set()


def test_a_model_goes_from_one_trainer_to_the_next_and_to_plain_calls(make):
    first = make("SFT", True, bf16=True, max_steps=1)
    run(first)
    model = first.model
    assert model.train()(**batch()).logits is None
    data = {"train_dataset": texts("prompt", "chosen", "rejected"), "processing_class": tokenizer()}
    second = trl.DPOTrainer(model, args=make("DPO", bf16=True, max_steps=1).args, **data)
    assert "linear_logprobs" in run(second)[2] and first.report.replaced["linear_logprobs"] == ["DPOTrainer"]
    popcorn.unpatch(second)
    with popcorn.trace(quiet=True) as trace:
        assert model(**batch()).logits is not None
    assert not trace.cases


def penalty(outputs):
    return outputs.logits.square().mean()


class Reads(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return outputs.loss + outputs.logits.square().mean()


class ReadsElsewhere(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return penalty(model(**inputs))


def plain(kind, model, folder):
    args = transformers.TrainingArguments(str(folder), use_cpu=True, max_steps=1, report_to=[], save_strategy="no")
    return kind(model, args, train_dataset=[{name: each[0] for name, each in batch().items()}])


def test_a_trainer_that_reads_logits_gets_them_or_the_remedy(tmp_path):
    model = build()
    report = popcorn.patch(model)
    assert_trains_alike(plain(Reads, model, tmp_path), plain(Reads, build(), tmp_path))
    assert "reads the logits" in report.left["linear_cross_entropy"][""]
    with pytest.raises(popcorn.PopcornError, match="skip_logits=False"):
        plain(ReadsElsewhere, pickle.loads(pickle.dumps(copy.deepcopy(model))), tmp_path).train()
    assert "linear_cross_entropy" in run(plain(transformers.Trainer, model, tmp_path))[2] & report.replaced.keys()


def test_a_subclass_of_sft_that_reads_logits_gets_them(make):
    class Penalised(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss = super().compute_loss(model, inputs, False, num_items_in_batch)
            return loss + model(**inputs).logits[:, 0].square().mean()

    popcorn.patch(patched := make("SFT", subclass=Penalised))
    assert_trains_alike(patched, make("SFT", subclass=Penalised))
