"""A varied few of the sweep's types, and faults that it must catch. `nox -s models` runs every type."""

import functools

import miniature
import miniature_inputs
import pytest
import sweep
import torch
from miniature import CAUSAL, IMAGE_TEXT

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")

TEXT = "llama gemma2 cohere granite olmo2 gpt2 mixtral deepseek_v3 gpt_oss qwen3_next bamba lfm2 moshi"
QUICK = [(CAUSAL, name) for name in TEXT.split()] + [(IMAGE_TEXT, name) for name in ("gemma3", "llava", "qwen2_5_vl")]


@pytest.mark.parametrize(("kind", "model_type"), QUICK)
def test_a_patched_type_is_like_the_unpatched_one(kind, model_type):
    result = sweep.compare(kind, model_type)
    assert result.verdict == sweep.ALIKE and not result.skipped, str(result)
    # This bamba has a z-loss, which reads the logits.
    assert result.fused == (model_type != "bamba"), str(result)


def test_what_ran_is_read_from_the_trace():
    whole, padded, unfused = (
        sweep.compare(CAUSAL, "llama", functools.partial(popcorn.patch, **switches))
        for switches in ({}, {"unpad": False}, {"linear_cross_entropy": False, "swiglu": False})
    )
    assert [(each.fused, each.flat) for each in (whole, padded, unfused)] == [(1, 1), (1, 0), (0, 0)]
    assert "swiglu" in whole.ops - unfused.ops


def wrong_norm(model):
    """LayerNorm's centring, in one RMSNorm."""
    model.model.layers[1].input_layernorm.register_forward_pre_hook(lambda _, x: x[0] - x[0].mean(-1, keepdim=True))


def wrong_gradient(model):
    model.model.layers[0].post_attention_layernorm.weight.register_hook(lambda gradient: gradient * 1.001)


def lost_gradient(model):
    model.model.norm.weight.requires_grad_(False)


def ignored_mask(model):
    model.model.register_forward_pre_hook(lambda _, a, named: (a, named | {"attention_mask": None}), with_kwargs=True)


def drawn_number(model):
    torch.rand(1)


TRAINING = {"full", "right-padded", "left-padded", "packed", "cached packed"}


@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        (wrong_norm, TRAINING | {"greedy", "padded greedy"}),
        (wrong_gradient, TRAINING),
        (lost_gradient, TRAINING),
        (ignored_mask, {"left-padded", "padded greedy"}),
        (drawn_number, {"patch"}),
    ],
)
def test_a_planted_fault_is_caught(fault, checks):
    result = sweep.compare(CAUSAL, "llama", fault)
    assert (result.verdict, set(result.faults)) == (sweep.DIFFERS, checks)


def test_a_gradient_that_is_not_a_number_is_caught():
    assert sweep.difference({"weight": torch.tensor([1, torch.nan])}, {"weight": torch.ones(2)})


def test_a_refusal_is_a_result_and_any_other_error_a_break():
    def raising(error):
        def patch(model):
            raise error

        return sweep.compare(CAUSAL, "llama", patch)

    refused, broken = raising(popcorn.hf.UnsupportedModelError("no")), raising(KeyError("lm_head"))
    assert (refused.verdict, refused.failed, broken.verdict, broken.failed) == (sweep.REFUSED, 0, sweep.BREAKS, 1)
    assert "lm_head" in str(broken)


def test_images_reach_the_vision_tower():
    model = miniature.build(IMAGE_TEXT, "mistral3")
    for inputs in miniature_inputs.image_batches(model).values():
        assert sweep.train(model, inputs)["model.vision_tower.patch_conv.weight"].norm() > 0


def test_the_command_writes_its_page_and_fails_on_a_difference(tmp_path, monkeypatch, capsys):
    page = tmp_path / "types.md"
    assert sweep.main(["llama", "qwen2", "--write", str(page)]) == 0
    assert "| loss, layers, flat | llama, qwen2 |" in page.read_text(encoding="utf-8")
    monkeypatch.setattr(sweep, "compare", functools.partial(sweep.compare, patch=wrong_gradient))
    assert sweep.main(["llama"]) == 1
    with pytest.raises(SystemExit):
        sweep.main(["lama"])
    assert "lama" in capsys.readouterr().err
