"""The patch beside the libraries that people train with, and on real weights."""

import peft
import pytest
import torch
import transformers
from ranks import rank_main
from tiny import assert_alike, batch, build, forced, pair, step

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def test_trainer_with_gradient_accumulation_and_an_evaluation_that_reads_logits(tmp_path):
    data = [{name: rows[0] for name, rows in batch(1, 9, seed).items()} for seed in range(12)]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=3, max_steps=3, optim="sgd",
            learning_rate=0.1, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, compute_metrics=lambda p: {"logit": float(abs(p.predictions).mean())}
        )
        loss, metrics = trainer.train().training_loss, trainer.evaluate(data)
        return dict(model.named_parameters()) | {
            "all": torch.tensor([loss, metrics["eval_loss"], metrics["eval_logit"]])
        }

    stock, patched = pair()
    assert_alike(train(patched), train(stock))


@pytest.mark.parametrize("order", ["patch first", "adapt first"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "lm_head"]], ids=str)
def test_lora_with_frozen_weights(targets, order):
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)

    stock, patched = adapted(build()), adapted(pair()[order == "patch first"])
    if order == "adapt first":
        popcorn.patch(patched)
    with forced("popcorn"):
        found = step(patched, batch())
    assert_alike(found, step(stock, batch()))
    assert all("lora" in name for name in list(found)[1:]) and patched(**batch()).logits is None


def test_a_model_under_accelerates_device_hooks():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    stock, patched = build(), build()
    for module in patched.modules():
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    popcorn.patch(patched)
    with popcorn.trace(quiet=True) as trace:
        assert_alike(step(patched, batch()), step(stock, batch()))
        popcorn.unpatch(patched)
        step(patched, batch())
    assert trace.choices["swiglu"].total() == 2


def test_ddp_and_fsdp2_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, args=(tmp_path,), nprocs=2)


def test_real_weights_give_the_same_loss_gradients_and_greedy_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = tokenizer(["The capital of France is", "Water boils at"], return_tensors="pt", padding=True)
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)

    def run(backend=None):
        with forced(backend):
            gradients = step(model.train(), {**inputs, "labels": labels})
        return gradients, model.eval().generate(**inputs, do_sample=False, max_new_tokens=12)

    expected, tokens = run()
    assert not popcorn.patch(model).left
    for backend in (None, "popcorn"):
        found, same_tokens = run(backend)
        assert_alike(found, expected, tolerance=1e-3)
        assert torch.equal(same_tokens, tokens)
    assert "Paris" in tokenizer.decode(tokens[0])
