"""What must hold on every release that we claim. `nox -s oldest` and `nox -s versions` run it."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from judging import small_case

import popcorn
from popcorn import KERNELS
from popcorn.declare.samples import draw
from popcorn.measure.timer import Step

CPU = torch.device("cpu")
INTERPRETED = """
import torch
from judging import assert_passes, small_case

for name in ("rms_norm", "swiglu", "rope", "linear_cross_entropy"):
    assert_passes(name, "popcorn", small_case(name, dtype="float32", tokens=3), torch.device("cpu"))
"""


def test_every_reference_runs_forward_and_backward():
    for name, op in KERNELS.items():
        case = small_case(name, dtype="float32", tokens=12)
        try:
            Step(op.spec, op["torch"], case, draw(op.spec, case, CPU))()
        except Exception as error:
            error.add_note(f"in {name}")
            raise


def test_a_training_steps_kernels_pass_in_the_interpreter():
    variables = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", INTERPRETED], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
@pytest.mark.parametrize("forced", ["never", "by keyword", "in a block"])
def test_compiled_code_gives_the_gradient_and_runs_a_forced_backend(forced):
    torch.compiler.reset()
    calls = []

    @popcorn.register_kernel()
    def cube(x: KERNELS["softmax"].spec.reference.__annotations__["x"]):
        return x**3

    cube.register("mine")(lambda x: calls.append(x) or x * x * x)

    def function(x):
        if forced == "in a block":
            with cube["mine"]:
                return cube(x).sum()
        return cube(x, backend=None if forced == "never" else "mine").sum()

    x = torch.randn(3, 8, requires_grad=True)
    torch.compile(function, backend="aot_eager", fullgraph=forced == "never")(x).backward()
    torch.testing.assert_close(x.grad, 3 * x.square())
    assert bool(calls) == (forced != "never")


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_patched_model_gives_the_same_loss_and_gradients(family, checkpointed):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=99, num_hidden_layers=2, head_dim=8, **sizes)
    stock = transformers.AutoModelForCausalLM.from_config(config).train()
    popcorn.patch(patched := copy.deepcopy(stock))
    if checkpointed:
        patched.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(99, (2, 12))
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}

    def results(model):
        (loss := model(**batch, use_cache=False).loss).backward()
        return [loss, *(parameter.grad for parameter in model.parameters())]

    with popcorn.trace() as trace:
        torch.testing.assert_close(results(patched), results(stock))
    assert all(name in str(trace) for name in ("rms_norm", "swiglu", "linear_cross_entropy"))
