"""The adapters of norms, activations, losses and linear layers, on FLA's real kernels."""

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, DispatchError
from popcorn.backends.fla import MANIFEST
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge
from popcorn.measure.trial import as_outputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Triton is not supported")
MODULES = ("activation", "norm", "norm_linear", "linear", "positional", "loss")
OPS = [adapter.op for adapter in MANIFEST.adapters if adapter.entry.partition(":")[0] in MODULES]
LOSS_OPTIONS = {"ignore_index": 3, "label_smoothing": 0.1, "softcap": 2.5}
UNUSUAL = [
    ("add_rms_norm", {"eps": 0.1, "offset": 1.0}),
    ("addmm", {"alpha": 0.7, "beta": -1.3}),
    ("bit_linear", {"bias": True, "norm_weight": True, "norm_bias": True}),
    ("cross_entropy", LOSS_OPTIONS | {"reduction": "none"}),
    ("group_norm", {"bias": True, "num_groups": 4, "eps": 0.1}),
    ("group_norm_linear", {"linear_bias": True, "num_groups": 4, "eps": 0.1}),
    ("grpo", {"beta": 0.7, "completion_mask": True}),
    ("l2_norm", {"eps": 10.0}),
    ("linear_cross_entropy", LOSS_OPTIONS | {"bias": True, "reduction": "sum"}),
    ("log_sigmoid", {"temperature": 16.0}),
    ("rotary_embedding", {"interleaved": True}),
    ("swiglu_linear", {"bias": True}),
    *[("matmul", {"activation": name}) for name in ("leaky_relu", "relu", "sigmoid", "tanh")],
    *[(f"{norm}_norm", {"bias": True, "eps": 0.1}) for norm in ("layer", "rms")],
    *[(f"{norm}_norm_gated", {"bias": True, "activation": "sigmoid", "eps": 0.1}) for norm in ("layer", "rms")],
    *[
        (f"{norm}_norm_{rest}", {"norm_bias": False, "linear_bias": True, "eps": 1.0})
        for norm in ("layer", "rms")
        for rest in ("linear", "linear_quant", "swish_linear")
    ],
]


@pytest.fixture
def device(triton_device):
    """On a CPU, what FLA gives to torch.compile runs eagerly: building C++ takes seconds a function."""
    with torch.compiler.set_stance("force_eager" if triton_device.type == "cpu" else "default"):
        yield triton_device


def tiny_case(name, dtype="bfloat16", **changes):
    dims = {"hidden": 40, "channels": 40, "normalized_shape": 40, "inner": 40, "vocab": 72, "heads": 2}
    changes = {"approximate": "tanh"} if name == "gelu" else changes
    return small_case(name, dims | {"batch": 2, "seq": 3}, dtype, **changes)


def adapter_of(name):
    return KERNELS[name].definition.named("fla").load()


def trainable_arguments(name, case, device):
    arguments = draw(KERNELS[name].spec, case, device)
    return arguments | {key: arguments[key].requires_grad_() for key in case.grad}


@pytest.mark.parametrize(("name", "changes"), [*((name, {}) for name in OPS), *UNUSUAL], ids=str)
def test_it_matches_the_reference(name, changes, device):
    assert_passes(name, "fla", tiny_case(name, **changes), device)


@pytest.mark.parametrize("name", ["bit_linear", "layer_norm_linear_quant", "rms_norm_linear_quant", "softmax"])
def test_it_matches_in_float32(name, device):
    assert_passes(name, "fla", tiny_case(name, "float32"), device)


@pytest.mark.parametrize("name", ["addmm", "bias_gelu", "linear_cross_entropy", "matmul", "softmax"])
def test_our_own_autograd_functions_survive_every_hazard(name, device):
    assert_passes(name, "fla", tiny_case(name), device, thorough=True)


@pytest.mark.parametrize("name", OPS)
def test_a_second_order_gradient_is_refused(name, device):
    case, spec = tiny_case(name), KERNELS[name].spec
    arguments = trainable_arguments(name, case, device)
    output = as_outputs(spec.call(adapter_of(name), arguments))[0]
    with pytest.raises(DispatchError, match="second-order"):
        torch.autograd.grad(output.sum(), arguments[case.grad[0]], create_graph=True)


def test_fla_alone_rounds_some_bfloat16_weights_to_the_wrong_side(device):
    from fla.modules.fused_bitlinear import bit_linear

    spec, case = KERNELS["bit_linear"].spec, small_case("bit_linear", {"hidden": 8, "out_features": 8}, grad=False)
    arguments = draw(spec, case, device)
    # The mean magnitude is 0.99902, which bfloat16 holds as 1. Halves are just above the true threshold.
    arguments["weight"] = torch.tensor([0.5] * 4 + [1.5] * 3 + [1.4921875]).repeat(8, 1).to(arguments["x"])
    verdicts = [judge(spec, each, case, arguments, device, False) for each in (bit_linear, adapter_of("bit_linear"))]
    assert [verdict.status for verdict in verdicts] == ["fail", "pass"]


def test_channel_mixing_trains_past_torchs_limit_on_recompiles(triton_device):
    from fla.ops.rwkv7.channel_mixing import channel_mixing_rwkv7

    def train(function, dtype):
        name = "rwkv7_channel_mixing"
        function(*trainable_arguments(name, tiny_case(name, dtype), triton_device).values())[0].sum().backward()

    torch.compiler.reset()
    with (
        torch.compiler.set_stance(force_backend="eager"),
        torch._dynamo.config.patch(recompile_limit=1),
        torch.autograd.set_multithreading_enabled(False),
    ):
        for dtype in ("float32", "float16"):
            train(adapter_of("rwkv7_channel_mixing"), dtype)
        with pytest.raises(Exception, match="fullgraph=True"):
            train(channel_mixing_rwkv7, "bfloat16")
    torch.compiler.reset()


def test_addmm_ignores_nan_in_x_when_beta_is_zero(device):
    arguments = draw(KERNELS["addmm"].spec, tiny_case("addmm", "float32", beta=0.0), device)
    arguments["x"].fill_(torch.nan)
    torch.testing.assert_close(adapter_of("addmm")(*arguments.values()), arguments["a"] @ arguments["b"])


@pytest.mark.parametrize(
    ("name", "dims", "dtype", "changes", "fits"),
    [
        ("rms_norm", {"normalized_shape": 32768}, "bfloat16", {}, True),
        ("rms_norm", {"normalized_shape": 16385}, "float32", {}, False),
        ("group_norm", {"channels": 65536}, "float32", {"num_groups": 4}, True),
        ("group_norm", {"channels": 65540}, "float32", {"num_groups": 4}, False),
    ],
)
def test_the_limit_on_a_row_is_the_librarys_own(name, dims, dtype, changes, fits, device):
    op, case = KERNELS[name], small_case(name, dims, dtype, grad=False, tokens=1, **changes)
    assert (op.definition.named("fla").limit_refusals(case) == []) == fits
    verdict = judge(op.spec, adapter_of(name), case, draw(op.spec, case, device), device, False)
    assert verdict.status == "pass" if fits else "64KB" in verdict.reason
