"""Patched models on the first-party kernels. It lies outside `models`, whose tests choose Triton's interpreter."""

import contextlib
import copy

import pytest
import torch

import popcorn

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning"),
]
GPU = torch.device("cuda", 0)
SHAPE = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.08, "use_cache": False}
OPS = ("rms_norm", "add_rms_norm", "rope", "swiglu", "geglu", "linear_cross_entropy")
OPS += ("lora_linear", "lora_qkv", "lora_mlp")
FORCED = dict.fromkeys(OPS, "popcorn") | dict.fromkeys(("attn", "norm_rope"), "popcorn:triton")


def batch(form):
    ids, place = torch.randint(3, 512, (3, 300)), torch.arange(300)
    real = place < torch.tensor([[300], [41], [170]] if form == "padded" else [[300]] * 3)
    extra = {"padded": {"attention_mask": real.long()}, "packed": {"position_ids": place[None] % 133}, "full": {}}
    inputs = {"input_ids": ids, "labels": ids.where(real & (place > 30), -100), **extra[form]}
    return {name: tensor.to(GPU) for name, tensor in inputs.items()}


def results(model, inputs):
    loss = model(**inputs).loss
    return [loss.detach(), *torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])]


@pytest.mark.parametrize(
    ("kind", "form", "varlen", "changes"),
    [
        ("mistral", "padded", "popcorn", {"sliding_window": None}),
        ("mistral", "full", "popcorn", {"sliding_window": 20}),
        ("qwen3", "packed", "popcorn:triton", {}),
        ("gemma3_text", "full", "popcorn:triton", {"sliding_window": 20, "_sliding_window_pattern": 2}),
        ("gemma2", "padded", "popcorn:triton", {"sliding_window": 20, "attn_implementation": "eager"}),
        ("llama", "padded", "popcorn", {"lora": True}),
    ],
)
def test_bfloat16_is_as_near_to_float32_as_the_stock_model(kind, form, varlen, changes):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    stock, inputs = transformers.AutoModelForCausalLM.from_config(config).to(GPU, torch.bfloat16), batch(form)
    if "lora" in changes:
        peft = pytest.importorskip("peft")
        stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    patched, truth = copy.deepcopy(stock.train()), results(copy.deepcopy(stock).float(), inputs)
    popcorn.patch(patched)
    with contextlib.ExitStack() as stack, popcorn.trace(quiet=True) as trace:
        for name, backend in (FORCED | {"attn_varlen": varlen}).items():
            stack.enter_context(popcorn.KERNELS[name][backend])
        found = results(patched, inputs)
    assert set(trace.choices["attn_varlen"]) == {varlen} and ("lora_mlp" in trace.choices) == ("lora" in changes)
    for ours, theirs, true in zip(found, results(stock, inputs), truth, strict=True):
        assert (ours - true).norm() < 2 * (theirs - true).norm() + 2**-9 * true.norm()
