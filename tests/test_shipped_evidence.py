"""What a Hopper GPU would be given from the shipped records, worked out with no GPU."""

import itertools
import re
from collections import Counter

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from popcorn import KERNELS
from popcorn.bench import outlook
from popcorn.bench.cli import main
from popcorn.bench.support import matrix
from popcorn.bench.terminal import Exit
from popcorn.declare.manifest import Caution
from popcorn.declare.plan import dims_for, plan, usual_case
from popcorn.declare.samples import draw
from popcorn.evidence.store import all_stores, shipped_store
from popcorn.selection import candidates
from popcorn.selection.objective import Criteria

GPU = torch.device("cuda", 0)
LIBRARIES = {"liger-kernel": "0.8.7", "flash-linear-attention": "0.6.2"}
# What has been measured in full, and must stay so.
SWEPT_BACKENDS = ("torch", "inductor", "liger", "popcorn", "quack")
SWEPT = [
    *("rms_norm", "add_rms_norm", "layer_norm", "rms_norm_gated", "swiglu", "geglu", "softmax"),
    *("rope", "rotary_embedding", "cross_entropy", "linear_cross_entropy", "selective_log_softmax"),
]


@pytest.fixture
def explain_on(hopper):
    def explain_on(arch, name, tokens, grad, libraries=None, criteria=None, changes=None, float32=(), dims=None):
        spec = KERNELS[name].spec
        case = usual_case(spec, dims_for(spec, tokens, spec.sizes.models[0] | (dims or {})), "bfloat16", grad, changes)
        case = case._replace(dtypes=case.dtypes | {name: "float32" for name in float32 if name in case.dtypes})
        return hopper.explain(name, case, criteria, arch, libraries)

    return explain_on


def test_the_committed_cache_matches_its_records(capsys):
    assert main(["merge", "--check"]) in (Exit.OK, Exit.STALE), capsys.readouterr()


@pytest.mark.parametrize("name", SWEPT)
def test_a_swept_backend_has_a_record_for_every_planned_case(name, monkeypatch):
    op = KERNELS[name]
    entries = shipped_store().entries(name)
    # A limit may depend on the version of torch.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(entries[0].environment.torch))
    swept = [impl for impl in op.definition.implementations.values() if impl.name in SWEPT_BACKENDS]
    have = {(entry.impl, entry.kind, str(entry.dims)) for entry in entries}
    wanted = {
        (impl.name, op.spec.kind(item.case), str(item.case.dims))
        for item in plan(op.spec, "cuda")
        for impl in swept
        if not impl.limit_refusals(item.case) and (item.timed or impl.name != "torch")
    }
    assert {(impl, kind) for impl, kind, _ in wanted - have} == set()
    assert {entry.status for entry in entries if entry.impl == "popcorn"} == {"pass"}


@pytest.mark.parametrize("name", SWEPT)
def test_hopper_gets_a_first_party_kernel_for_training_and_ampere_the_reference(name, explain_on):
    explanation = explain_on("sm_90", name, 16000, grad=True)
    assert explanation.backend == "popcorn" and "carried over" in str(explanation)
    assert explain_on("sm_80", name, 16000, grad=True).backend == "torch"


@pytest.mark.parametrize("tokens", [256, 1024, 4096, 16384])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 1024)])
@pytest.mark.parametrize("unfused", [{"softcap": 50.0}, {"sinks": True}], ids=str)
def test_a_timing_of_fused_attention_does_not_speak_for_a_call_that_torch_cannot_fuse(
    tokens, causal, window, unfused, explain_on
):
    explanation = explain_on("sm_90", "attn", tokens, True, changes=unfused | {"causal": causal, "window_size": window})
    assert explanation.backend == "popcorn:triton", explanation


def test_decoding_gets_one_too(explain_on):
    assert {explain_on("sm_90", name, 8, grad=False).backend for name in ("rms_norm", "swiglu", "rope")} == {"popcorn"}


def test_compiled_code_calls_the_rotary_kernel_only_for_a_large_step(explain_on):
    choices = [
        explain_on("sm_90", "rope", tokens, True, criteria=Criteria(compiled=True)).backend for tokens in (256, 8192)
    ]
    assert choices == ["torch", "popcorn"]


def test_a_librarys_recorded_fault_keeps_it_out(explain_on):
    explanation = explain_on("sm_90", "cross_entropy", 8192, True, {"liger-kernel": "0.8.7"})
    assert "a row of -inf" in next(each.objection for each in explanation.candidates if each.impl.name == "liger")


def test_every_op_has_a_pass_and_each_library_keeps_its_count(hopper):
    support = matrix.build(list(KERNELS.values()), shipped_store())
    assert [name for name in KERNELS if not support.counted(name)] == []
    passes = Counter(backend for name in KERNELS for backend in support.counted(name))
    assert Counter(fla=72, liger=24, quack=5, unsloth=6, fa4=2, cudnn=1) - passes == Counter()
    assert sum(any(cell.backward_in_bf16 for cell in support.counted(name).values()) for name in KERNELS) > 85


@pytest.mark.parametrize("name", list(KERNELS))
def test_every_op_is_timed_beside_its_reference_at_a_small_and_a_large_size_of_a_model(name):
    spec = KERNELS[name].spec
    entries = [entry for entry in shipped_store().entries(name) if entry.timing and not entry.thorough]
    references, others = ({e.size.tokens for e in entries if (e.impl == "torch") == wanted} for wanted in (True, False))
    planned = [spec.tokens(item.case.dims) for item in plan(spec, "cuda") if not (item.tier or item.thorough)]
    assert min(references & others) <= max(16, min(planned)) and max(references & others) >= min(1024, max(planned))


@pytest.mark.parametrize("name", ["gated_delta_rule", "kda"])
@pytest.mark.parametrize("gates", [(), ("g",), ("beta",), ("g", "beta")])
def test_training_a_delta_rule_in_bf16_needs_no_library_to_escape_the_token_loop(name, gates, explain_on):
    # A reentrant checkpoint's first pass has no gradient.
    for grad, compiled, wide_state, *flags in itertools.product((False, True), repeat=6):
        changes = dict(zip(("initial_state", "output_final_state", "cu_seqlens"), flags, strict=True))
        float32 = (*gates, "initial_state") if wide_state else gates
        explanation = explain_on("sm_90", name, 4096, grad, None, Criteria(compiled=compiled), changes, float32)
        assert explanation.backend.startswith("popcorn"), explanation


@pytest.mark.parametrize(
    ("name", "changes", "float32"),
    [
        ("gated_delta_rule", {"normalize_qk": True}, ("g",)),
        ("causal_conv1d", {"activation": "silu"}, ()),
        ("mamba2_scan", {"D": True}, ("dt", "A", "D")),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_hybrid_reaches_our_triton_kernels(name, changes, float32, packed, explain_on, monkeypatch):
    monkeypatch.delenv("POPCORN_CHECK_ON_FIRST_USE")
    changes = changes | {"cu_seqlens": packed}
    explanation = explain_on("sm_90", name, 8192, True, None, Criteria(lean=True), changes, float32)
    assert (explanation.nominee, explanation.backend) == (None, "popcorn:triton"), explanation


@pytest.mark.parametrize(
    ("name", "tokens", "grad"),
    [
        *itertools.product(("decode_attn", "decode_qkv", "decode_glu"), (1, 32), [False]),
        *itertools.product(("float8_linear", "float8_qkv", "float8_mlp", "float8_norm"), [16384], (False, True)),
    ],
)
def test_a_captured_step_and_float8_reach_our_triton_kernels(name, tokens, grad, explain_on):
    assert explain_on("sm_90", name, tokens, grad).backend == "popcorn:triton"


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs Hopper")
@pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
@pytest.mark.parametrize("name", ["gated_delta_rule", "kda"])
@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled"])
def test_a_real_training_call_never_walks_its_tokens(name, way, monkeypatch):
    op = KERNELS[name]
    dims = dims_for(op.spec, 600, {"heads": 4, "key_dim": 128, "value_dim": 128})
    case = usual_case(op.spec, dims, "bfloat16", grad=True)
    given = draw(op.spec, case._replace(dtypes=case.dtypes | {"g": "float32"}), GPU)
    leaves = [given[key].requires_grad_() for key in case.grad]
    expected = torch.autograd.grad(op.reference(*leaves).square().sum(), leaves)
    # Dispatch must have read the reference before it is changed.
    op.explain(*leaves)
    monkeypatch.setattr("popcorn.kernels.linear_attention._scan._walk", None)
    ways = {
        "eager": op,
        "checkpointed": lambda *inputs: checkpoint(op, *inputs, use_reentrant=True),
        "compiled": torch.compile(lambda *inputs: op(*inputs), fullgraph=True, backend="aot_eager"),
    }
    ways[way](*leaves).square().sum().backward()
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert (leaf.grad - gradient).norm() < 0.03 * gradient.norm()


def test_untuned_evidence_admits_its_library_and_says_what_it_is(explain_on):
    explanation = explain_on("sm_90", "gla", 8192, True, {"flash-linear-attention": "0.6.2"})
    assert explanation.backend == "fla" and "0.6.2+untuned" in str(explanation)


@pytest.mark.parametrize(
    ("name", "backend", "tokens", "call"),
    [
        ("embedding", "liger", 4096, {}),
        ("linear_jsd", "liger", 16, {}),
        ("multi_token_attention", "liger", 256, {"float32": ("weight",)}),
        ("ttt", "fla", 1024, {"changes": {"initial_state": True}}),
        ("comba", "fla", 1024, {"float32": ("g",), "dims": {"key_dim": 32, "value_dim": 32}}),
    ],
)
def test_a_pass_beside_a_known_fault_does_not_admit_a_call_that_could_have_it(name, backend, tokens, call, explain_on):
    explanation = explain_on("sm_90", name, tokens, True, LIBRARIES, **call)
    cautions = [each.reason for each in KERNELS[name].definition.named(backend).limits if isinstance(each, Caution)]
    assert [each.objection for each in explanation.candidates if each.impl.name == backend] == cautions


def test_inductor_does_not_get_the_call_on_which_it_ran_out_of_memory(explain_on):
    assert [explain_on("sm_90", "wall_attn", tokens, True).backend for tokens in (128, 4096)] == ["inductor", "torch"]


def test_info_on_a_measured_gpu_names_the_libraries_to_install(hopper, monkeypatch, capsys):
    spec = KERNELS["swiglu"].spec
    chosen = hopper.explain("swiglu", usual_case(spec, {"...": 4096, "hidden": 14336}, "bfloat16", True))
    monkeypatch.setattr(outlook, "environment_of", lambda device: candidates.environment_of(GPU))
    monkeypatch.setattr(outlook, "KERNELS", {"swiglu": KERNELS["swiglu"]})
    outlook.show(GPU, all_stores())
    output = capsys.readouterr().out
    assert chosen.backend != "torch" and re.search(rf"{chosen.backend} .* runs 1 of 1: swiglu", output)
    assert re.search("For more kernels, install .*liger-kernel", output) and "No evidence" not in output


@pytest.mark.parametrize("arch", ["sm_80", "sm_120", "gfx942"])
@pytest.mark.parametrize("name", SWEPT)
def test_another_gpu_checks_what_hopper_runs(name, arch, explain_on, monkeypatch):
    on_hopper = explain_on("sm_90", name, 8000, grad=True).backend
    monkeypatch.delenv("POPCORN_CHECK_ON_FIRST_USE")
    explanation = explain_on(arch, name, 8000, grad=True)
    assert (explanation.backend, explanation.nominee) == ("torch", on_hopper)


def test_another_release_of_a_library_is_checked_before_it_runs(explain_on, monkeypatch):
    monkeypatch.delenv("POPCORN_CHECK_ON_FIRST_USE")
    found = []
    for version in ("0.6.2", "0.6.3"):
        KERNELS["gla"]._router.chooser.index.forget()
        KERNELS["gla"]._router.forget()
        explanation = explain_on("sm_90", "gla", 8192, True, {"flash-linear-attention": version})
        found.append((explanation.backend, explanation.nominee))
    assert found == [("fla", None), ("popcorn", "fla")] and "went from 0.6.2 to 0.6.3" in str(explanation)


def test_the_shipped_evidence_can_be_ignored(explain_on, monkeypatch):
    monkeypatch.setenv("POPCORN_SKIP_REPORTS", "1")
    assert explain_on("sm_90", "rms_norm", 8, grad=False).backend == "torch"
