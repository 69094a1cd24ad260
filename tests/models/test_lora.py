"""PEFT's adapters on the LoRA ops, against PEFT's own layers."""

import contextlib
import copy
import functools
import pickle

import peft
import pytest
import tiny
import torch
import transformers
from tiny import assert_alike, batch, padded, step
from torch.utils._python_dispatch import TorchDispatchMode

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning", "ignore::UserWarning:peft")

FUSED = {"lora_qkv": 1, "lora_linear": 1, "lora_mlp": 1}
APART = {"lora_linear": 7}
CHECKPOINTS = {"held": None, "checkpointed": {"use_reentrant": False}, "reentrant": {"use_reentrant": True}}


def config(**changes):
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.LoraConfig(task_type="CAUSAL_LM", **usual | changes)


def adapted(model, checkpoints=None, **changes):
    if checkpoints:
        model.gradient_checkpointing_enable(checkpoints)
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**changes)).train()


def pair(kind="llama", shape=None, dtype=torch.float32, **changes):
    """Of one layer, whose input needs a gradient as a later layer's does."""
    stock = adapted(tiny.build(kind, **{"num_hidden_layers": 1} | (shape or {})).to(dtype), **changes)
    stock.get_input_embeddings().requires_grad_()
    patched = copy.deepcopy(stock)
    popcorn.patch(patched)
    return stock, patched


def layer_of(model):
    return model.get_base_model().model.layers[0]


@contextlib.contextmanager
def calls(backend="popcorn"):
    """Yields how often each LoRA op ran, once the block has ended."""
    counts = {}
    with contextlib.ExitStack() as stack, popcorn.trace(quiet=True) as trace:
        for name in tiny.LORA_OPS:
            stack.enter_context(popcorn.KERNELS[name][backend])
        yield counts
    counts |= {name: trace.choices[name].total() for name in tiny.LORA_OPS if name in trace.choices}


def seeded_step(model, inputs=None):
    torch.manual_seed(2)
    return step(model, inputs or batch())


def assert_same_step(stock, patched, expected_calls, backend="popcorn"):
    with calls(backend) as counts:
        found = seeded_step(patched)
    assert_alike(found, seeded_step(stock))
    assert counts == expected_calls


@pytest.mark.parametrize("backend", ["popcorn", "torch"])
@pytest.mark.parametrize("kind", tiny.CONFIGS)
def test_every_family(kind, backend):
    assert_same_step(*pair(kind), {"lora_linear": 4} if kind == "phi3" else FUSED, backend)


SETTINGS = {
    "rslora": ({"use_rslora": True}, FUSED),
    "ranks": ({"rank_pattern": {"k_proj": 2, "up_proj": 7}, "alpha_pattern": {"v_proj": 1}}, FUSED),
    "dropout": ({"lora_dropout": 0.3}, APART),
    "q and v": ({"target_modules": ["q_proj", "v_proj"]}, {"lora_linear": 2}),
    "gate and down": ({"target_modules": ["gate_proj", "down_proj"]}, {"lora_linear": 2}),
    "modules_to_save": (
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["k_proj", "mlp"]},
        {"lora_linear": 2},
    ),
    "trained biases": (
        {"shape": {"attention_bias": True, "mlp_bias": True}, "bias": "all"},
        {"lora_qkv": 1, "lora_linear": 4},
    ),
    "lora_bias": ({"shape": {"attention_bias": True, "mlp_bias": True}, "lora_bias": True}, {}),
    "dora": ({"use_dora": True}, {}),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_settings(setting):
    changes, expected = SETTINGS[setting]
    assert_same_step(*pair(**changes), expected)


def second_adapter(model, active, **changes):
    torch.manual_seed(3)
    model.add_adapter("other", config(r=3, **changes))
    model.base_model.set_adapter(active)
    model.train()


def freeze(model, word):
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= word not in name


def doubling_hook(path):
    return lambda model: layer_of(model).get_submodule(path).register_forward_hook(lambda _, x, y: 2 * y)


def parametrise(model):
    torch.nn.utils.parametrize.register_parametrization(
        layer_of(model).mlp.up_proj.base_layer, "weight", torch.nn.Tanh()
    )


ONLY_QKV = {"lora_qkv": 1, "lora_linear": 3}
CHANGES = {
    "another adapter": (lambda model: second_adapter(model, "other", target_modules=["o_proj"]), {"lora_linear": 1}),
    "two adapters": (lambda model: second_adapter(model, ["default", "other"]), FUSED),
    "two with dropout": (lambda model: second_adapter(model, ["default", "other"], lora_dropout=0.5), {}),
    "set_scale": (lambda model: layer_of(model).mlp.up_proj.set_scale("default", 0.0), FUSED),
    "trained weights": (lambda model: model.requires_grad_(), FUSED),
    "frozen As": (lambda model: freeze(model, "lora_A"), FUSED),
    "frozen input": (lambda model: freeze(model, "embed"), FUSED),
    "disabled": (lambda model: model.base_model.disable_adapter_layers(), {}),
    "merged": (lambda model: model.merge_adapter(), {}),
    "unmerged": (lambda model: (model.merge_adapter(), model.unmerge_adapter()), FUSED),
    "unloaded": (lambda model: model.merge_and_unload(), {}),
    "hook on a layer": (doubling_hook("self_attn.k_proj"), {"lora_linear": 3, "lora_mlp": 1}),
    "hook on a base layer": (doubling_hook("mlp.gate_proj.base_layer"), ONLY_QKV),
    "hook on an A": (doubling_hook("mlp.up_proj.lora_A.default"), ONLY_QKV),
    "hook on a B": (doubling_hook("mlp.down_proj.lora_B.default"), ONLY_QKV),
    "hook on a dropout": (doubling_hook("mlp.down_proj.lora_dropout.default"), ONLY_QKV),
    "parametrised weight": (parametrise, ONLY_QKV),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_the_patch(change):
    (stock, patched), (apply, expected) = pair(), CHANGES[change]
    apply(stock), apply(patched)
    assert_same_step(stock, patched, expected)


def test_a_hook_on_every_module_sees_pefts_layers():
    stock, patched = pair()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, x, y: 2 * y if isinstance(module, torch.nn.Identity) else None
    ):
        assert_same_step(stock, patched, {})


def test_a_replaced_forward_of_pefts_class_runs(monkeypatch):
    (stock, patched), own = pair(), peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", functools.wraps(own)(lambda self, x: 2 * own(self, x)))
    assert_same_step(stock, patched, {})


def test_another_attention_function_gets_the_module_itself(monkeypatch):
    functions, seen = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS, []
    sdpa = functions["sdpa"]

    def watching(module, *args, **kwargs):
        seen.append(module)
        return sdpa(module, *args, **kwargs)

    stock, patched = pair()
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", watching)
    assert_same_step(stock, patched, {"lora_mlp": 1})
    assert seen[0] is layer_of(patched).self_attn


@pytest.mark.parametrize("checkpoints", CHECKPOINTS)
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_patch_before_the_adapters_with_accumulated_padded_batches(checkpoints, dropout):
    def gradients(model):
        model = adapted(model, CHECKPOINTS[checkpoints], lora_dropout=dropout)
        for seed in range(2):
            model(**padded(seed=seed)).loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}

    stock, patched = tiny.build(), tiny.build()
    # On fewer rows, dropout draws other masks.
    popcorn.patch(patched, unpad=not dropout)
    with calls() as counts:
        found = gradients(patched)
    assert_alike(found, gradients(stock))
    assert counts.keys() == (APART if dropout else FUSED).keys()


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_checkpoint_recomputes_as_it_ran_though_a_hook_comes_or_goes(hooked):
    stock, patched = pair(checkpoints=CHECKPOINTS["checkpointed"])

    def watching(phase):
        watched = layer_of(patched).self_attn.q_proj
        return watched.register_forward_hook(lambda *_: None) if phase == hooked else contextlib.nullcontext()

    with calls():
        with watching("forward"):
            loss = patched(**batch()).loss
        with watching("backward"):
            loss.backward()
    found = {name: p.grad for name, p in patched.named_parameters() if p.requires_grad}
    assert_alike(found | {"loss": loss}, step(stock, batch()))


LATE_CHANGES = {
    "set_adapter": lambda model: second_adapter(model, "other"),
    "scale": lambda model: layer_of(model).mlp.down_proj.scale_layer(3),
    "disable": lambda model: model.base_model.disable_adapter_layers(),
    "safe merge": lambda model: model.merge_adapter(safe_merge=True),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_the_backward_is_of_the_adapters_as_they_were_in_the_forward(change):
    def gradients(model):
        loss = model(**batch()).loss
        LATE_CHANGES[change](model)
        loss.backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    stock, patched = pair()
    with calls():
        assert_alike(gradients(patched), gradients(stock))


def test_a_weight_overwritten_before_the_backward_is_an_error():
    _, patched = pair()
    with calls():
        loss = patched(**batch()).loss
    layer_of(patched).mlp.down_proj.base_layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("weights", "autocast"),
    [("bfloat16", None), ("bfloat16", "bfloat16"), ("bfloat16", "float16"), ("float32", "bfloat16")],
)
def test_half_precision_is_as_near_to_float32_as_pefts_own(weights, autocast):
    stock, patched = pair(dtype=getattr(torch, weights), shape={"initializer_range": 0.05}, r=8)
    context = functools.partial(torch.autocast, "cpu", autocast and getattr(torch, autocast), bool(autocast))
    inputs = batch(4, 32)
    truth = step(copy.deepcopy(stock).float(), inputs)
    with calls() as counts:
        found = step(patched, inputs, context)
    theirs = step(stock, inputs, context)

    def errors(results):
        return torch.stack([(results[name] - true).norm() / true.norm() for name, true in truth.items()])

    assert counts == FUSED and all(found[name].dtype is torch.float32 for name in found if "lora" in name)
    assert errors(found).norm() < 1.15 * errors(theirs).norm() and errors(found).max() < 1.3 * errors(theirs).max()


class Products(TorchDispatchMode):
    """Counts the matrix products that read a weight."""

    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "mm" in function.__name__ and any(each.data_ptr() == self.address for each in args)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("backend", ["popcorn", "torch"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_a_checkpoint_does_not_recompute_the_down_projection(dropout, backend):
    counts = []
    for model in pair(checkpoints=CHECKPOINTS["checkpointed"], lora_dropout=dropout):
        with calls(backend), Products(layer_of(model).mlp.down_proj.weight) as products:
            step(model, batch())
        counts.append(products.count)
    assert counts == [3, 2]


def test_the_mlp_holds_two_wide_tensors():
    _, patched = pair()
    wide, saved = (14, tiny.SHAPE["intermediate_size"]), []
    with calls(), torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        layer_of(patched).mlp(torch.ones(14, tiny.SHAPE["hidden_size"], requires_grad=True))
    assert saved.count(wide) == 2


def test_generation_and_batches_of_several_adapters():
    stock, patched = pair(lora_dropout=0.5)
    ids, options = batch(3)["input_ids"], {"max_new_tokens": 3, "do_sample": False}
    for model in (stock, patched):
        second_adapter(model, "default")
        model.eval()
    with calls() as counts:
        assert torch.equal(patched.generate(input_ids=ids, **options), stock.generate(input_ids=ids, **options))
    assert counts == dict.fromkeys(FUSED, 3)
    mixed = {"input_ids": ids, "adapter_names": ["other", "__base__", "default"]}
    with calls() as counts:
        torch.testing.assert_close(patched(**mixed).logits, stock(**mixed).logits, rtol=1e-4, atol=1e-4)
    assert not counts


def test_compiled_code_has_no_graph_break():
    stock, patched = pair()
    for module in (layer_of(patched).self_attn, layer_of(patched).mlp):
        module.compile(fullgraph=True, backend="eager")
    assert_same_step(stock, patched, {})


def test_the_switch_the_report_copies_and_unpatch():
    stock, patched = pair()
    doubling_hook("self_attn.o_proj")(hooked := copy.deepcopy(stock))
    report = popcorn.patch(hooked, swiglu=False)
    assert [name.rpartition(".")[2] for name in report.replaced["lora"]] == ["q_proj", "k_proj", "v_proj"]
    hooks, *gate = report.left["lora"].values()
    assert "hooks" in hooks and gate == ["it needs swiglu"] * 3
    assert "lora" not in str(popcorn.patch(tiny.build()))
    assert_same_step(stock, pickle.loads(pickle.dumps(patched)), FUSED)
    assert set(popcorn.patch(patched, lora=False).left["lora"].values()) == {"switched off"}
    assert_same_step(stock, patched, {})
    popcorn.patch(patched), popcorn.unpatch(patched)
    assert_same_step(stock, patched, {})
