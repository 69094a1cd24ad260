"""Every op that the patch calls has a kernel, however the model is trained or evaluated."""

import functools
import itertools

import peft
import pytest
import tiny
import torch

import popcorn
from popcorn import KERNELS
from popcorn.declare.plan import dims_for, plan

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
AUTOCASTS = {BF16: (None, BF16, FP16), FP32: (None, BF16, FP16), FP16: (None, FP16)}
# In training mode, with gradients, and what else the call is given.
MODES = [
    (True, True, {}),
    (True, True, tiny.padded()),
    (True, False, {}),
    (False, True, {}),
    (False, False, {}),
    (False, False, {"skip_logits": True}),
    (False, False, {"labels": None}),
]
OPS = (*tiny.OPS, *tiny.LORA_OPS, "norm_rope", "attn", "attn_varlen")
# Llama 2, with two tokens added, GPT-2, Llama 3, with one token added, and Gemma 2.
VOCABULARIES = (32000, 32002, 50257, 128256, 128257, 256000)


@functools.cache
def traced():
    """One case for each op and kind. Autocast reaches only matrix products, so a GPU gives the same kinds."""
    with popcorn.trace(quiet=True) as trace:
        for family, weights, lora in itertools.product(tiny.CONFIGS, AUTOCASTS, (False, True)):
            model = tiny.build(family).to(weights)
            popcorn.patch(model)
            if lora:
                # Training drops inputs, and evaluation does not.
                adapters = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.1)
                model = peft.get_peft_model(model, adapters)
            for autocast, (training, grad, extra) in itertools.product(AUTOCASTS[weights], MODES):
                with torch.set_grad_enabled(grad), torch.autocast("cpu", autocast, enabled=autocast is not None):
                    model.train(training)(**tiny.batch() | extra)
        # A reentrant checkpoint's first pass has no gradient, nor has a frozen layer.
        for weights in (BF16, FP16):
            model = tiny.build("mistral").to(weights).requires_grad_(False)
            popcorn.patch(model)
            model(**tiny.padded()), model(**tiny.padded((3, 2)))
    return {(item.op, KERNELS[item.op].spec.kind(item.case)): item.case for item in trace.cases}


def at_real_sizes(name):
    spec = KERNELS[name].spec
    first = spec.sizes.models[0]
    models = [first | {"vocab": size} for size in VOCABULARIES] if "vocab" in first else [first]
    cases = [case for (op, _), case in traced().items() if op == name]
    # No fused attention takes float32.
    cases = [case for case in cases if not name.startswith("attn") or case.dtypes["q"] != "float32"]
    if name in tiny.LORA_OPS:
        # With no autocast, float32 adapters on float16 weights stay in float32.
        cases = [case for case in cases if case.autocast or case.dtypes["x"] != "float16"]
    assert len(cases) >= 6
    # At a few thousand rows a norm's time is the host's, and torch's own fused one wins.
    tokens = 4096 if "vocab" in first else 16384
    return [case._replace(dims=dims_for(spec, tokens, model)) for case in cases for model in models]


def test_the_grid_calls_every_patched_op_and_no_other():
    assert {op for op, _ in traced()} == set(OPS)


@pytest.mark.parametrize("name", OPS)
def test_every_kind_and_shape_class_is_a_thorough_case_of_a_gpus_plan(name):
    spec = KERNELS[name].spec
    planned = {(spec.kind(item.case), spec.shape_class(item.case.dims)) for item in plan(spec, "cuda") if item.thorough}
    called = {(spec.kind(case), spec.shape_class(case.dims).replace("even", "odd")) for case in at_real_sizes(name)}
    assert called - planned == set()


@pytest.mark.parametrize("name", OPS)
def test_hopper_admits_the_first_party_kernel_and_runs_a_fused_one(name, hopper):
    for case in at_real_sizes(name):
        explanation = hopper.explain(name, case)
        ours = [each for each in explanation.candidates if each.impl.name.partition(":")[0] == "popcorn"]
        assert any(not each.objection for each in ours), explanation
        # With no window or soft cap, this reference is itself torch's fused attention.
        fused = name == "attn" and case.options["window_size"] is None and case.options["softcap"] is None
        assert explanation.backend != "torch" or fused, explanation


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm"])
def test_no_length_of_a_training_batch_changes_the_norms_kernel(name, hopper):
    ranker = KERNELS[name]._router.chooser.ranker
    ranker.seen.clear(), KERNELS[name]._router.forget()
    tiny.pair()[1].bfloat16()(**tiny.padded())
    ((case, _, criteria),) = ranker.seen.values()
    spec = KERNELS[name].spec
    cases = [case._replace(dims=dims_for(spec, tokens, spec.sizes.models[0])) for tokens in (300, 2000, 5000, 16000)]
    assert {hopper.explain(name, each, criteria).backend for each in cases} == {"popcorn"}
