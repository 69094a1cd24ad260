"""The q and k norms inside the rotation, and the last residual add inside the next layer's norm."""

import copy

import miniature
import pytest
import torch
import transformers
from tiny import assert_alike, batch, padded, pair, step

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def calls(models, inputs):
    with popcorn.trace(quiet=True) as trace:
        found = step(models[1], inputs)
    assert_alike(found, step(models[0], inputs))
    return {op: sum(counts.values()) for op, counts in trace.choices.items()}


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_a_kernel_takes_the_place_of_both_head_norms_and_the_rotation(kind):
    models = pair(kind)
    apart = calls(models, padded())
    with popcorn.KERNELS["norm_rope"]["popcorn:triton"]:
        fused = calls(models, padded())
        assert fused["norm_rope"] == 2 and "rope" not in fused and fused["rms_norm"] == apart["rms_norm"] - 4
        shapes = []
        models[1].model.layers[0].self_attn.k_norm.register_forward_hook(lambda *each: shapes.append(each[2].shape))
        assert calls(models, batch())["norm_rope"] == 1 and len(shapes) == 1
        assert set(popcorn.patch(models[1], norm_rope=False).left["norm_rope"].values()) == {"switched off"}
        assert "norm_rope" not in calls(models, batch())


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi3"])
def test_only_the_last_layer_adds_apart(kind):
    assert calls(pair(kind, num_hidden_layers=3), padded())["add_rms_norm"] == 3 + 2


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text"])
def test_so_too_with_a_routers_scores_and_with_mixers(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    stock = miniature.build(miniature.CAUSAL, kind)
    patched = copy.deepcopy(stock)
    popcorn.patch(patched)
    assert calls((stock, patched), padded())["add_rms_norm"] == 2 + 1


@pytest.mark.parametrize("where", ["layers.0", "layers.1.input_layernorm"])
def test_a_hook_between_two_layers_still_changes_the_result(where):
    models = pair()
    for model in models:
        model.model.get_submodule(where).register_forward_hook(lambda module, inputs, output: output.add_(1))
    with torch.no_grad():
        torch.testing.assert_close(models[1](**batch()).loss, models[0](**batch()).loss)


def test_a_checkpointed_layer_does_only_its_own_work():
    models = pair()
    models[1].gradient_checkpointing_enable({"use_reentrant": False})
    assert calls(models, batch())["add_rms_norm"] == 2
