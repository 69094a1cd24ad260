"""Every op, present and future, under torch.compile and torch.export: as dispatch chooses, and on each backend here."""

import functools
import inspect

import pytest
import torch

from popcorn import KERNELS
from popcorn.backends.popcorn import MANIFEST, delta, float8, routed
from popcorn.declare.manifest import FORWARD_ONLY
from popcorn.declare.plan import check_cases, dims_for, usual_case
from popcorn.declare.samples import draw
from popcorn.kernels._attention_limits import HALF_PRECISION
from popcorn.measure.trial import as_outputs, random_like

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
# Building C++ takes seconds an op, so on a CPU the others stop at the traced forward and backward graphs.
WITH_INDUCTOR = ("rms_norm", "rope", "linear_cross_entropy", "gla")
READ_ON_THE_HOST = ("attn_varlen", "momoe", "experts")
# These calls are in float32. test_attention_layouts.py compiles the attention kernels.
CALLS = [(name, None) for name in KERNELS] + [
    (each.op, f"popcorn:{each.variant}" if each.variant else "popcorn")
    for each in MANIFEST.adapters
    if not {FORWARD_ONLY, HALF_PRECISION, routed.IN_BFLOAT16, delta.IN_HALF, float8.IN_BFLOAT16} & {*each.limits}
]
FIRST_PARTY = {each.op for each in MANIFEST.adapters if FORWARD_ONLY not in each.limits}


def calls(is_quick):
    return [pytest.param(*call, marks=() if is_quick(*call) else pytest.mark.slow) for call in CALLS]


# The interpreter takes half a minute over the scan.
FULL_GRAPHS = calls(
    lambda name, backend: name != "mamba2_scan" if backend else name in WITH_INDUCTOR + READ_ON_THE_HOST
)
EXPORTS = calls(lambda name, backend: name in FIRST_PARTY)


@pytest.fixture(autouse=True)
def nothing_compiled(triton_device):
    torch.compiler.reset()


def arguments_for(op, tokens, device):
    spec = op.spec
    fixed = spec.fixed_dims(check_cases(spec, "cpu")[0].case.dims)
    case = usual_case(spec, dims_for(spec, tokens, fixed), "float32", grad=True)
    drawn = draw(spec, case, device)
    return {name: drawn[name].requires_grad_(name in case.grad) for name in case.dtypes}


def required_options(op):
    usual = check_cases(op.spec, "cpu")[0].case.options
    return {option.name: usual[option.name] for option in op.spec.options if option.default is inspect.Parameter.empty}


def with_gradients(function, tensors):
    outputs = as_outputs(function(**tensors))
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    if not (used := [output for output in outputs if output.requires_grad]):
        return list(outputs)
    upstream = [random_like(output, seed) for seed, output in enumerate(used)]
    return [*outputs, *torch.autograd.grad(used, leaves, upstream, materialize_grads=True)]


def assert_like_reference(op, function, tensors):
    expected = with_gradients(functools.partial(op.reference, **required_options(op)), tensors)
    torch.testing.assert_close(with_gradients(function, tensors), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "backend"), FULL_GRAPHS)
def test_one_full_graph_serves_every_length(name, backend, triton_device):
    op, options = KERNELS[name], required_options(KERNELS[name])
    compiler = "inductor" if name in WITH_INDUCTOR or triton_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(
        lambda **tensors: op(**tensors, **options, backend=backend), fullgraph=True, dynamic=True, backend=compiler
    )
    assert_like_reference(op, compiled, arguments_for(op, 33, triton_device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (21, 39):
            assert_like_reference(op, compiled, arguments_for(op, tokens, triton_device))


@pytest.mark.parametrize(("name", "backend"), EXPORTS)
def test_export(name, backend, triton_device):
    op, options = KERNELS[name], required_options(KERNELS[name])

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return op(**tensors, **options, backend=backend)

    example = arguments_for(op, 33, triton_device)
    shapes = {key: dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for key, tensor in example.items()}
    program = torch.export.export(Model(), (example,), dynamic_shapes=(shapes,)).module()
    assert_like_reference(op, lambda **tensors: program(tensors), arguments_for(op, 21, triton_device))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("mode", ["eager", "reduce-overhead"])
@pytest.mark.parametrize(("name", "backend"), CALLS)
def test_cuda_graph_capture(name, backend, mode, triton_device):
    op, tensors = KERNELS[name], arguments_for(KERNELS[name], 33, triton_device)
    if name in READ_ON_THE_HOST and op.explain(**tensors, backend=backend).backend == "torch":
        pytest.skip("its reference waits for the GPU, which a capture forbids")

    def call(*values):
        return as_outputs(op(**dict(zip(tensors, values, strict=True)), **options, backend=backend))

    options = required_options(op)
    if mode == "eager":
        samples = tuple(arguments_for(op, 33, triton_device).values())
        graphed = torch.cuda.make_graphed_callables(call, samples, allow_unused_input=True)
    else:
        graphed = torch.compile(call, fullgraph=True, mode=mode)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_like_reference(op, lambda **given: graphed(*given.values()), tensors)
