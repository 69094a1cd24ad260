"""What the rules take, what they leave, and that probing leaves no trace."""

import copy
import pickle
import random

import miniature
import miniature_inputs
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny import assert_alike, build, padded, step
from torch import nn

import popcorn
from popcorn.hf.own_head import own_forward
from popcorn.hf.replica import replica
from popcorn.hf.rules import norm as norm_rule
from popcorn.hf.swap import swap

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
WIDTH = 16


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.gain, self.eps, self.formula = nn.Parameter(torch.randn(WIDTH)), 1e-6, formula

    def forward(self, x):
        return self.formula(x, self.gain, self.eps)


class Gated(nn.Module):
    def __init__(self, formula, linear=nn.Linear):
        super().__init__()
        self.w1, self.w2, self.w3 = linear(WIDTH, 24), linear(24, WIDTH), linear(WIDTH, 24)
        self.formula, self.limit = formula, 7.0

    def forward(self, rows):
        return self.w2(self.formula(self.w3(rows), self.w1(rows)))


class Int8Linear(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.register_buffer("packed", torch.randint(-9, 9, (out_features * in_features,), dtype=torch.int8))

    def forward(self, x):
        return x @ self.packed.view(self.in_features, -1).to(x.dtype) / 20


def rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def swiglu(a, b):
    return F.silu(a) * b


def passes(module, shape=(2, 3, WIDTH)):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    y = module(x)
    return {"y": y, **dict(enumerate(torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])))}


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: nn.RMSNorm(WIDTH), "rms_norm"),
        (lambda: nn.RMSNorm(WIDTH, 1e-3, elementwise_affine=False), "rms_norm"),
        (lambda: nn.LayerNorm(WIDTH), "layer_norm"),
        (lambda: nn.LayerNorm(WIDTH, bias=False), "layer_norm"),
        (lambda: Norm(lambda x, gain, eps: rms(x, eps) * gain), "rms_norm"),
        (lambda: Norm(lambda x, gain, eps: rms(x, eps) * (1 + gain)), "rms_norm"),
        (lambda: Gated(swiglu), "swiglu"),
        (lambda: Gated(swiglu, Int8Linear), "swiglu"),
        (lambda: Gated(lambda a, b: F.gelu(a, approximate="tanh") * b), "geglu"),
        (lambda: Gated(lambda a, b: swiglu(a.clamp(max=7), b.clamp(-7, 7))), "swiglu"),
    ],
)
def test_a_hand_written_layer_is_known_by_what_it_computes(make, op):
    stock = nn.Sequential(make())
    patched = copy.deepcopy(stock)
    assert popcorn.patch(patched).replaced == {op: ["0"]}
    with popcorn.trace(quiet=True) as trace:
        assert_alike(passes(patched), passes(stock))
    assert set(trace.choices) == {op}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Norm(lambda x, gain, eps: x / (x.square().mean(-1, keepdim=True).sqrt() + eps) * gain),
        lambda: Norm(lambda x, gain, eps: rms(x, 10 * eps) * gain),
        lambda: Norm(lambda x, gain, eps: rms(x, eps) * gain.detach() + 0 * gain),
        lambda: Norm(lambda x, gain, eps: x * (x.detach().square().mean(-1, keepdim=True) + eps).rsqrt() * gain),
        lambda: Norm(lambda x, gain, eps: (rms(x, eps) * gain,)),
        lambda: Norm(lambda x, gain, eps: (rms(x, eps) * gain).squeeze(1)),
        lambda: nn.LayerNorm((3, WIDTH)),
        lambda: Gated(lambda a, b: F.gelu(a) * b),
        lambda: Gated(lambda a, b: swiglu(a, b).clamp(max=1000)),
        lambda: Gated(lambda a, b: F.dropout(swiglu(a, b), 0.1)),
    ],
)
def test_one_that_only_looks_the_part_is_left_with_a_reason(make):
    model = nn.Sequential(make())
    kind, report = type(model[0]), popcorn.patch(model)
    assert type(model[0]) is kind and not report.replaced and [*map(list, report.left.values())] == [["0"]]


def test_two_modules_of_one_class_are_probed_apart_and_the_rest_is_reported():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, WIDTH))

        def forward(self, x):
            return x @ self.weight.T

    report = popcorn.patch(nn.Sequential(Gated(swiglu), Gated(lambda a, b: a.relu() * b), Router()))
    assert report.replaced == {"swiglu": ["0"]} and list(report.left["swiglu"]) == ["1"]
    assert report.unrecognised == {"Router": ["2"]} and "no rule is for Router" in repr(report)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_probing_leaves_no_trace_and_minds_no_mode(mode):
    model, expected = build("qwen3"), popcorn.patch(build("qwen3")).replaced
    states = torch.get_rng_state(), random.getstate()
    with mode(), popcorn.trace(quiet=True) as trace, popcorn.KERNELS["rms_norm"]["popcorn"]:
        assert popcorn.patch(model).replaced == expected
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert not trace.choices and all(each.grad is None for each in model.parameters())


def test_a_large_model_on_the_meta_device_gets_everything():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.MixtralConfig())
    report = popcorn.patch(model)
    assert not report.left and len(report.replaced["experts"]) == 32 and "unpad" in report.replaced


def test_layers_that_differ_share_the_probe_of_their_norms(monkeypatch):
    model, probed = build("qwen3", num_hidden_layers=4), []
    for at, layer in enumerate(model.model.layers):
        layer.scale = 0.5**at
    monkeypatch.setattr(norm_rule, "replica", lambda module: probed.append(module) or replica(module))
    assert len(popcorn.patch(model).replaced["add_rms_norm"]) == 4
    assert sorted(len(each.weight) for each in probed) == [16, 32]


def pair(model_type, kind=miniature.CAUSAL):
    stock = miniature.build(kind, model_type).train()
    patched = copy.deepcopy(stock)
    return stock, patched, popcorn.patch(patched)


@pytest.mark.parametrize(
    ("model_type", "switch", "reason"),
    [
        ("recurrent_gemma", "unpad", "mixes tokens"),
        ("llama4_text", "unpad", "attn_varlen"),
        ("deepseek_v32", "attn", "takes indices"),
        ("bamba", "linear_cross_entropy", "needs its logits"),
    ],
)
def test_what_a_short_batch_might_hide_is_left(model_type, switch, reason):
    assert reason in next(iter(pair(model_type)[2].left[switch].values()))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("model_type", ["granite", "mixtral", "gpt2"])
def test_a_models_own_forward_gives_the_loss_with_no_logits_also_from_a_pickle(model_type, checkpointed):
    stock, patched, _ = pair(model_type)
    patched = pickle.loads(pickle.dumps(patched))
    if checkpointed:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = miniature_inputs.text_batches(stock)["right-padded"] | {"num_items_in_batch": 23}
    inputs |= {"output_router_logits": True} if model_type == "mixtral" else {}
    assert_alike(step(patched, inputs), step(stock, inputs), 1e-3)
    assert patched(**inputs).logits is None and patched(**inputs, return_dict=False)[0] == patched(**inputs).loss
    for found in (patched(**inputs, skip_logits=False), patched.eval()(**inputs)):
        torch.testing.assert_close(found.logits, stock(**inputs).logits, rtol=1e-3, atol=1e-3)


def test_logits_that_turn_out_to_be_needed_are_built():
    stock = miniature.build(miniature.CAUSAL, "bamba").train()
    patched, inputs = copy.deepcopy(stock), miniature_inputs.text_batches(stock)["full"]
    # The rule would see that its z-loss reads them. Another model may do so only for some inputs.
    swap(patched, type(stock), own_forward, "lm_head", None, False, False, True)
    found, expected = patched(**inputs), stock(**inputs)
    torch.testing.assert_close((found.loss, found.logits), (expected.loss, expected.logits))


def test_a_vision_language_model_runs_long_text_flat_under_lora():
    peft = pytest.importorskip("peft")
    stock, patched, _ = pair("llava", miniature.IMAGE_TEXT)
    models = []
    for model in (stock, patched):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)))
    inputs = padded((400, 330, 300))
    inputs |= {name: inputs[name].where(inputs[name] < 3, inputs[name] % 9 + 3) for name in ("input_ids", "labels")}
    with popcorn.trace(quiet=True) as trace:
        assert_alike(step(models[1], inputs), step(models[0], inputs), 1e-3)
    assert {"linear_cross_entropy", "lora_qkv", "lora_mlp"} < set(trace.choices)
    assert {item.case.dims["total"] for item in trace.cases if item.op == "attn_varlen"} == {1056}


@pytest.mark.parametrize("precision", ["autocast", "bf16"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "cohere", "deepseek_v3", "olmo2"])
def test_half_precision_keeps_its_dtypes_and_its_loss(model_type, precision):
    models = [each.bfloat16() if precision == "bf16" else each for each in pair(model_type)[:2]]
    inputs = miniature_inputs.text_batches(models[0])["right-padded"]
    expected, found = (
        step(each, inputs, lambda: torch.autocast("cpu", enabled=precision != "bf16")) for each in models
    )
    assert {name: each.dtype for name, each in found.items()} == {name: each.dtype for name, each in expected.items()}
    torch.testing.assert_close(found["loss"], expected["loss"], rtol=0.02, atol=0)


@pytest.mark.parametrize("model_type", ["granite", "gpt_neox"])
def test_a_model_that_keeps_its_own_forward_compiles_to_one_graph(model_type):
    torch.compiler.reset()
    stock, patched, _ = pair(model_type)
    patched.compile(fullgraph=True, backend="eager")
    inputs = miniature_inputs.text_batches(stock)["full"] | {"use_cache": False}
    assert_alike(step(patched, inputs), step(stock, inputs), 1e-3)
