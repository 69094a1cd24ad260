"""Padded, packed and windowed batches through torch's variable-length kernel. It lies outside `models`, whose tests
choose Triton's interpreter.
"""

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


def batch(form):
    ids, place = torch.randint(3, 512, (3, 300)), torch.arange(300)
    real = place < torch.tensor([[300], [41], [170]] if form == "padded" else [[300]] * 3)
    extra = {"padded": {"attention_mask": real.long()}, "packed": {"position_ids": place[None] % 133}, "window": {}}
    inputs = {"input_ids": ids, "labels": ids.where(real & (place > 30), -100), **extra[form]}
    return {name: tensor.to(GPU) for name, tensor in inputs.items()}


def results(model, inputs):
    loss = model(**inputs).loss
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize("form", ["padded", "packed", "window"])
def test_bfloat16_is_as_near_to_float32_as_the_stock_model(form):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.MistralConfig(**SHAPE, sliding_window=20 if form == "window" else None)
    stock, inputs = transformers.MistralForCausalLM(config).to(GPU, torch.bfloat16).train(), batch(form)
    patched, truth = copy.deepcopy(stock), results(copy.deepcopy(stock).float(), inputs)
    popcorn.patch(patched)
    with popcorn.KERNELS["attn_varlen"]["popcorn"], popcorn.trace(quiet=True) as trace:
        found = results(patched, inputs)
    assert trace.choices["attn_varlen"] == {"popcorn": 2}
    for ours, theirs, true in zip(found, results(stock, inputs), truth, strict=True):
        assert (ours - true).norm() < 2 * (theirs - true).norm() + 2**-9 * true.norm()
