"""transformers' experts modules on the `experts` op. Forcing a kernel stands in for a GPU's evidence."""

import copy
import importlib
import inspect
import pickle
import re
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from tiny import SHAPE, assert_alike, batch, step
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import popcorn
from popcorn.hf import swap
from popcorn.hf.experts import experts_forward, experts_variant
from popcorn.kernels import experts

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
PLAIN = (False, "swiglu", False, 1.0, 0.0, None, False)
OTHER = "it computes something other than experts does"
MIXTURE = {"num_hidden_layers": 1, "head_dim": 8, "num_experts_per_tok": 2}
CONFIGS = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 32, "swiglu_limit": 1.5},
}


def build(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | MIXTURE | CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("_bias"):
            nn.init.normal_(parameter)
    return model.train()


def swapped(model):
    (module,) = (each for each in model.modules() if experts_variant(each) is not None)
    swap.swap(module, type(module), experts_forward, *experts_variant(module))
    return model


def kernel_step(model, **context):
    with experts["popcorn"], popcorn.trace(quiet=True) as trace:
        found = step(model, batch(1, 5), **context)
    assert set(trace.choices["experts"]) == {"popcorn"}
    return found


class Written(nn.Module):
    """By hand, with no config."""

    def __init__(self, join=lambda self, gate, up: F.silu(gate) * up, **settings):
        super().__init__()
        self.gate_up_proj, self.down_proj = nn.Parameter(torch.randn(3, 8, 6)), nn.Parameter(torch.randn(3, 6, 4))
        vars(self).update(settings, join=join)

    def forward(self, x, ids, weights):
        both = torch.einsum("th,tkoh->tko", x, self.gate_up_proj[ids])
        results = torch.einsum("tki,tkhi->tkh", self.join(self, *both.chunk(2, -1)), self.down_proj[ids])
        return (results * weights[..., None]).sum(1).to(x.dtype)


class WithIdentityExpert(Written):
    def forward(self, x, ids, weights):
        return super().forward(x, ids.clamp(max=2), weights * (ids < 3)) + x * (weights * (ids == 3)).sum(1, True)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_model_trains_as_before_and_keeps_its_config(kind):
    stock = build(kind)
    model = pickle.loads(pickle.dumps(swapped(copy.deepcopy(stock))))
    assert_alike(kernel_step(model), step(stock, batch(1, 5)))
    assert model.config.to_dict() == stock.config.to_dict()


def test_float32_weights_under_autocast():
    stock, context = build("qwen3_moe"), lambda: torch.autocast("cpu", torch.bfloat16)
    found = kernel_step(swapped(copy.deepcopy(stock)), context=context)
    assert_alike(found, step(stock, batch(1, 5), context), 0.05)


@pytest.mark.parametrize("first", ["swap", pytest.param("peft", marks=pytest.mark.slow)])
def test_adapters_on_the_stacked_weights(first):
    def adapted(model):
        torch.manual_seed(0)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=names, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = adapted(swapped(build("gpt_oss"))) if first == "swap" else swapped(adapted(build("gpt_oss")))
    expected = step(adapted(build("gpt_oss")), batch(1, 5))
    assert len(expected) == 5
    assert_alike(kernel_step(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed(reentrant):
    model = swapped(build("qwen3_moe"))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(kernel_step(model), step(build("qwen3_moe"), batch(1, 5)))


@pytest.mark.slow
def test_compiled_in_one_graph():
    stock = build("gpt_oss").model.layers[0].mlp
    x, compiled = (
        torch.randn(1, 5, 32),
        torch.compile(swapped(copy.deepcopy(stock)), fullgraph=True, backend="aot_eager"),
    )
    with experts["popcorn"]:
        found = compiled(x)[0]
    for each in (found, expected := stock(x)[0]):
        each.square().sum().backward()
    assert_alike(
        {"y": found, "of weight": compiled.experts.gate_up_proj.grad},
        {"y": expected, "of weight": stock.experts.gate_up_proj.grad},
    )


@pytest.fixture
def mesh(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("first", [pytest.param("swap", marks=pytest.mark.slow), "fsdp"])
def test_fully_sharded(first, mesh):
    model = swapped(build("gpt_oss")) if first == "swap" else build("gpt_oss")
    fully_shard([*model.model.layers], mesh=mesh), fully_shard(model, mesh=mesh)
    found = kernel_step(model if first == "swap" else swapped(model))
    whole = {name: value if name == "loss" else value.full_tensor() for name, value in found.items()}
    assert_alike(whole, step(build("gpt_oss"), batch(1, 5)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("original", [True, False])
def test_flattened_by_the_first_fsdp(original, mesh):
    model = FullyShardedDataParallel(build("gpt_oss"), device_id=torch.device("cpu"), use_orig_params=original)
    torch.testing.assert_close(kernel_step(swapped(model))["loss"], step(build("gpt_oss"), batch(1, 5))["loss"])


class Quantised(torch.Tensor):
    pass


@pytest.mark.parametrize("why", ["no kernel", "quantised later", "a hook on the gate", "another implementation"])
def test_its_own_forward_runs(why, monkeypatch):
    module, calls = swapped(build("qwen3_moe")).model.layers[0].mlp.experts, []
    monkeypatch.setattr(type(module).__base__, "forward", lambda self, *args, **kwargs: calls.append(kwargs))
    given = torch.randn(1, 32), torch.tensor([[0, 1]])
    with experts["popcorn"]:
        assert module(*given, top_k_weights=torch.ones(1, 2)).shape == (1, 32) and not calls
    if why == "quantised later":
        module.down_proj = nn.Parameter(module.down_proj.detach().as_subclass(Quantised))
    elif why == "a hook on the gate":
        module.act_fn.register_forward_hook(lambda *args: None)
    elif why == "another implementation":
        module.config._experts_implementation = "sonicmoe"
    with experts["torch" if why == "no kernel" else "popcorn"]:
        module(*given, top_k_weights=torch.ones(1, 2))
    assert [list(each) for each in calls] == [["top_k_weights"]]


def clamped_after(self, gate, up):
    return F.silu(gate).clamp(max=self.bound) * up.clamp(-self.bound, self.bound)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Written, PLAIN),
        (lambda: Written(clamped_after, bound=3), (*PLAIN[:5], 3.0, True)),
        (lambda: Written(lambda self, gate, up: F.silu(up) * gate), OTHER),
        (lambda: Written(lambda self, gate, up: F.gelu(gate) * up), OTHER),
        (lambda: Written(lambda self, gate, up: F.silu(gate) * up.clamp(max=self.bound), bound=7.0), OTHER),
        (lambda: Written(lambda self, gate, up: F.silu(gate) * up.detach()), OTHER),
        (lambda: Written(lambda self, gate, up: F.dropout(F.silu(gate) * up, 0.3, self.training)).eval(), OTHER),
        (WithIdentityExpert, OTHER),
        (lambda: Written(scale=torch.ones(3)), "it also holds scale"),
        (lambda: Written().to(torch.float8_e4m3fn), "its weights are quantised"),
        (lambda: nn.utils.parametrizations.weight_norm(Written(), "down_proj"), "its weights are parametrised"),
        (lambda: nn.Linear(2, 2), None),
    ],
)
def test_what_the_probe_finds(make, expected):
    module, state = make(), torch.get_rng_state()
    assert experts_variant(module) == expected and torch.equal(state, torch.get_rng_state())


def test_like_layers_are_probed_once():
    seen = {}
    limits = [experts_variant(Written(clamped_after, bound=bound), seen)[5] for bound in (3.0, 3.0, 2.0)]
    assert limits == [3.0, 3.0, 2.0] and len(seen) == 2


def every_class():
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", file.read_text(), re.M):
            yield getattr(importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}"), name)


class AnyConfig:
    """Has every setting that some experts class reads."""

    _experts_implementation = "eager"
    hidden_size = 16

    def __getattr__(self, name):
        if "act" in name and "factor" not in name:
            return "gelu_pytorch_tanh" if name == "hidden_activation" else "silu"
        if name.endswith(("limits", "_list")):
            return [1.25] * 2
        if "size" in name or "dim" in name:
            return 24
        return 3 if "expert" in name else 1.25


@pytest.mark.slow
def test_every_experts_class_of_transformers_is_matched_or_left_for_a_reason():
    left, given = {}, (torch.randn(4, 16) * 2, torch.tensor([[0, 1], [2, 0], [1, 2], [0, 2]]), torch.rand(4, 2))
    for kind in (kinds := list(every_class())):
        takes = inspect.signature(kind.__init__).parameters
        stock = kind(AnyConfig(), **{name: 1 for name in ("swiglu_limit", "layer_idx") if name in takes})
        for parameter in stock.parameters():
            nn.init.normal_(parameter, std=0.3)
        if isinstance(variant := experts_variant(stock), str):
            left[kind.__name__] = variant
            continue
        expected = stock(*given)
        swap.swap(stock, kind, experts_forward, *variant)
        with experts["popcorn"], popcorn.trace(quiet=True) as trace:
            assert_alike({kind: stock(*given)}, {kind: expected})
        assert set(trace.choices["experts"]) == {"popcorn"}
    assert len(kinds) > 50
    assert left.keys() <= {f"{each}Experts" for each in ("Ergo", "NemotronH", "MuseSpark", "Inkling2", "Inkling2Loop")}
