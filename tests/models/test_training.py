"""The patch beside the libraries that people train with, and on real weights."""

import contextlib

import peft
import pytest
import torch
import transformers
from provided import pretrained_model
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


def switch_adapter(model, stack):
    model.set_adapter("other")
    return model(**batch(seed=1)).loss


def switch_and_train_both(model, stack):
    loss = switch_adapter(model, stack)
    for name, parameter in model.named_parameters():
        parameter.requires_grad |= "default" in name
    return loss


CHANGES = {
    "set_adapter": switch_adapter,
    "both adapters": switch_and_train_both,
    "disable_adapter": lambda model, stack: stack.enter_context(model.disable_adapter()),
    "eval": lambda model, stack: model.eval(),
    "scaling": lambda model, stack: stack.enter_context(peft.helpers.rescale_adapter_scale(model, 3.0)),
    "merge": lambda model, stack: model.merge_adapter(),
    "safe merge": lambda model, stack: model.merge_adapter(safe_merge=True),
}
HEADS = {
    "lora": {"target_modules": ["q_proj", "lm_head"]},
    "dropout": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.5},
    "dora": {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
    "saved": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}


def with_two_adapters(model, head):
    torch.manual_seed(1)
    first, second = (peft.LoraConfig(r=2, init_lora_weights=False, **HEADS[head]) for _ in range(2))
    model = peft.get_peft_model(model, first)
    model.add_adapter("other", second)
    for parameter in model.lm_head.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    # Whichever adapter is switched off, something below the head still learns.
    model.get_input_embeddings().requires_grad_()
    return model.train()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("head", HEADS)
def test_the_backward_is_of_the_head_as_it_was_in_the_forward(head, change):
    def gradients(model):
        model = with_two_adapters(model, head)
        output = model(**batch())
        with contextlib.ExitStack() as stack:
            more = CHANGES[change](model, stack)
            (output.loss + (more if torch.is_tensor(more) else 0)).backward()
        return output.logits, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    stock, patched = build(), build()
    # On fewer rows, dropout draws another mask.
    popcorn.patch(patched, skip_unlabelled=head != "dropout")
    (_, expected), (logits, found) = gradients(stock), gradients(patched)
    assert_alike(found, expected)
    assert logits is None


@pytest.mark.parametrize(("head", "rows"), [("lora", [7, 7]), ("dropout", [14]), ("saved", [])])
def test_an_adapted_head_builds_as_few_logits_at_once_as_it_soundly_can(head, rows):
    model, built = with_two_adapters(build(), head), []
    popcorn.patch(model, skip_unlabelled=False)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1] is model.lm_head.weight:
                built.append(args[0].shape[:-1].numel())
            return function(*args, **kwargs or {})

    with Watch(), forced("popcorn"):
        model(**batch())
    assert built == rows


def test_a_head_in_modules_to_save_compiles_to_one_graph():
    torch.compiler.reset()
    stock, patched = (with_two_adapters(model, "saved") for model in pair(num_hidden_layers=1, use_cache=False))
    patched.compile(fullgraph=True, backend="eager")
    assert_alike(step(patched, batch()), step(stock, batch()))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_backward_reads_the_weights_that_the_forward_read(autocast, monkeypatch):
    monkeypatch.setattr("popcorn.hf.mlp.FEWEST_RECOMPUTED_ELEMENTS", 0)

    def gradients(changed):
        model = pair()[1]
        with torch.autocast("cpu", enabled=autocast):
            loss = model(**batch()).loss
        for layer in (model.lm_head, model.model.layers[0].mlp.down_proj) if changed else ():
            layer.weight.data = torch.randn_like(layer.weight)
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    assert_alike(gradients(True), gradients(False), tolerance=0)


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


def test_ddp_and_fsdp_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(rank_main, args=(tmp_path,), nprocs=2)


@pytest.mark.slow
def test_real_weights_give_the_same_loss_gradients_and_greedy_tokens():
    name = pretrained_model()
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
