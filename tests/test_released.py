"""What b6f8b4c wrote still opens, and what it named is still there. Each program runs in a fresh process."""

import platform
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent / "fixtures" / "b6f8b4c"
# From its docs, scaffolds and pickles, and from the kernels that `loop start` copies into a user's folder.
NAMES = {
    "popcorn": """KERNELS Activation Adapter ArgumentError BackendUnavailableError BackendVersionError Boundaries
        CacheWarning Choice DeclarationError Defaulted DispatchError Domain Explanation FallbackWarning FileFormatError
        Free Labels Limit Logits Manifest Mask Op Parameter PopcornError Projection Record Rule Sizes Switch Uniform
        UnvalidatedWarning Use freeze load_frozen objective patch register_kernel set_objective trace tune unpatch
        kernels nn hf dispatch.registry.find""",
    "popcorn.backends.popcorn": "MANIFEST",
    "popcorn.bench.cli": "main",
    "popcorn.bench.loop": "",
    "popcorn.declare.case": "Case",
    "popcorn.declare.manifest": """Adapter Caution Limit Manifest FORWARD_ONLY USUAL_FLOATS at_most frozen multiple_of
        option_is same_dtype""",
    "popcorn.declare.plan": "CHECK_SHAPES",
    "popcorn.declare.spec": "Arguments",
    "popcorn.declare.split": "Backward Names Split",
    "popcorn.dispatch.boundary": "forward backward",
    "popcorn.dispatch.registry": "find KERNELS register_kernel",
    "popcorn.dispatch.workload": "Item",
    "popcorn.evidence.environment": "Environment TRITON_DISTRIBUTIONS",
    "popcorn.evidence.record": "Deviation Fingerprints Record Size Timing",
    "popcorn.hf": "PatchReport UnsupportedModelError patch unpatch",
    "popcorn.hf.attention": "attention_forward",
    "popcorn.hf.head": "causal_forward",
    "popcorn.hf.mask": "base_forward",
    "popcorn.hf.mlp": "mlp_forward",
    "popcorn.hf.norms": "layer_forward norm_forward",
    "popcorn.hf.swap": "_rebuild",
    "popcorn.kernels": """attn causal_conv1d chunk_global_cumsum chunk_local_cumsum embedding hadamard_transform
        kda_gate kda_gate_cumsum logsumexp mean_pooling rope rwkv7_addcmul rwkv7_gate_output rwkv7_k_update simple_gla
        solve_tril token_shift rms_norm.subject.named rms_norm.reference rms_norm.register rms_norm.lean
        rms_norm.validate rms_norm.benchmark rms_norm.explain rms_norm.explain_compiled rms_norm.available_backends""",
    "popcorn.kernels._adapting": """dense first_order library_call needs_grad private_copy product_dtype
        refuse_second_order""",
    "popcorn.kernels._precision": "widened",
    "popcorn.kernels.linear._mlp": "common_dtype",
    "popcorn.kernels.linear_attention._scan": "no_autocast spans",
    "popcorn.kernels.linear_attention._stateful": "scale_for",
    "popcorn.kernels.norm.rms_norm": "rms_norm",
    "popcorn.kernels.other.logsumexp": "logsumexp",
    "popcorn.nn": "LayerNorm LinearCrossEntropyLoss RMSNorm SwiGLUMLP",
    "popcorn.reports": "",
}
RECURRENCE = """
import torch

def inputs(tokens):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, tokens, 2, 8) for _ in range(3))
    tensors = q, k / k.norm(dim=-1, keepdim=True), v, -torch.rand(1, tokens, 2), torch.rand(1, tokens, 2)
    return [tensor.requires_grad_() for tensor in tensors]

def assert_is_the_recurrence(function, tokens, scale):
    given = inputs(tokens)
    state, rows = torch.zeros(2, 8, 8, dtype=torch.float64), []
    for q, k, v, g, beta in zip(*(tensor[0].double() for tensor in given)):
        state = state * g.exp()[:, None, None]
        state = state + (beta[:, None] * k)[:, :, None] * (v[:, None] - k[:, None] @ state)
        rows.append(scale * (q[:, None] @ state)[:, 0])
    upstream = torch.randn(1, tokens, 2, 8)
    results = function(*given), torch.stack(rows)[None].float()
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, given, upstream)) for y in results), atol=1e-4, rtol=1e-4)
"""


def run(*parts):
    program = "\n".join(map(textwrap.dedent, parts))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.fixture(autouse=True)
def beside_the_fixtures(tmp_path, monkeypatch):
    for path in FIXTURES.iterdir():
        (tmp_path / path.name).symlink_to(path.resolve())
    monkeypatch.setenv("PYTHONPATH", ":".join(str(Path(entry).absolute()) for entry in sys.path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.chdir(tmp_path)


def test_every_name_is_still_there():
    run(f"""
        import importlib, operator
        missing = []
        for module, names in {NAMES!r}.items():
            for name in ["__name__", *names.split()]:
                try:
                    operator.attrgetter(name)(importlib.import_module(module))
                except (ImportError, AttributeError) as error:
                    missing.append(f"{{module}}.{{name}}: {{error}}")
        assert not missing, missing

        # As `loop start` wrote it.
        import popcorn
        op = popcorn.KERNELS["softmax"]
        op.register("candidate", limits=op.subject.named("popcorn").limits)(lambda x: x.softmax(-1))
        assert "candidate" in op.available_backends()
    """)


def test_pickled_ops_records_and_cases_open_and_so_does_a_workload():
    run("""
        import pickle, torch
        with open("objects.pickle", "rb") as file:
            objects = pickle.load(file)
        (rms_norm, logsumexp), forced = objects["ops"], objects["forced"]
        x, weight = torch.randn(2, 5, 16, requires_grad=True), torch.randn(16)
        normed = torch.nn.functional.rms_norm(x, [16], weight, 1e-6)
        for pair in [(rms_norm(x, weight), normed), (forced(x, weight), normed), (logsumexp(x), x.logsumexp(-1))]:
            torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), x, None, True)) for y in pair))

        import popcorn
        assert rms_norm is popcorn.kernels.rms_norm and logsumexp is popcorn.kernels.logsumexp
        assert forced.backend == "torch"
        record = next(record for record in objects["records"] if record.impl == "popcorn")
        assert (record.status, record.device, record.case.dims["seq"]) == ("pass", "cpu", 256)
        assert repr(record).startswith("<pass gated_delta_rule[popcorn]") and record.timing.wall_us > 0
        assert popcorn.Record.from_row(record.to_row()).to_row() == record.to_row()
        cases = {item.op: item for item in objects["cases"]}
        assert {op: item.calls for op, item in cases.items()} == {"gated_delta_rule": 1, "rms_norm": 3, "logsumexp": 1}
        assert cases["rms_norm"].case.dtypes == {"x": "bfloat16", "weight": "float32"}

        from popcorn.dispatch.workload import read_workload
        # The op has since gained a dim and an option, which the file's case takes at their defaults.
        rule = cases["gated_delta_rule"]
        added = {"dims": rule.case.dims | {"value_heads": 2}, "options": rule.case.options | {"normalize_qk": False}}
        cases["gated_delta_rule"] = rule._replace(case=rule.case._replace(**added))
        assert {item.op: item for item in read_workload("workload.jsonl")} == cases
    """)


def test_pickled_patched_models_train_and_unpatch():
    run("""
        import json, torch
        with open("losses.json") as file:
            losses = json.load(file)
        models = {kind: torch.load(f"{kind}.pt", weights_only=False) for kind in losses}

        import popcorn, transformers
        ids = torch.arange(3, 31).reshape(2, 14)

        def step(model):
            with popcorn.trace(quiet=True) as trace:
                loss = model(input_ids=ids, labels=ids).loss
            return (loss, *torch.autograd.grad(loss, list(model.parameters()))), set(trace.choices)

        for kind, model in models.items():
            stock = transformers.AutoModelForCausalLM.from_config(model.config).train()
            stock.load_state_dict(model.state_dict())
            found, ops = step(model)
            assert ops >= {"rms_norm", "add_rms_norm", "rope", "geglu" if kind == "gemma2" else "swiglu"}, ops
            assert abs(found[0].item() - losses[kind]) < 1e-4, kind
            torch.testing.assert_close(found, step(stock)[0], atol=1e-5, rtol=1e-4)
            popcorn.unpatch(model)
            assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    """)


def test_exported_programs_run_forward_and_backward():
    program = """
        import popcorn.dispatch.boundary
        for name in ("forced", "untraceable"):
            program = torch.export.load(f"{name}.pt2")
            assert "popcorn.forward" in program.graph_module.code
            assert_is_the_recurrence(program.module(), 12, 0.5)
    """
    run(RECURRENCE, program)


def test_a_frozen_file_still_binds(tmp_path, monkeypatch):
    # The choice is of plain torch, which is the same on every kind of CPU.
    text = (FIXTURES / "frozen-cpu.jsonl").read_text()
    (tmp_path / "here.jsonl").write_text(text.replace("x86_64", platform.machine()))
    monkeypatch.setenv("POPCORN_FROZEN", "here.jsonl")
    program = """
        import popcorn
        with popcorn.trace(quiet=True) as trace:
            assert_is_the_recurrence(popcorn.kernels.gated_delta_rule, 100, 8**-0.5)
        assert trace.choices["gated_delta_rule"] == {"popcorn": 1}, trace
    """
    run(RECURRENCE, program)


def test_choices_frozen_on_hopper_bind_and_edited_kernels_need_new_evidence():
    """Only the GPU's description is stood in for, and nothing runs on it."""
    run("""
        import types, torch
        gpu = types.SimpleNamespace(name="NVIDIA H200", major=9, minor=0)
        torch.cuda.get_device_properties = lambda device=None: gpu
        torch.cuda.get_device_capability = lambda device=None: (9, 0)

        import os, warnings
        import popcorn
        from popcorn.call.chooser import Chooser
        from popcorn.call.settings import settings
        popcorn.load_frozen("frozen-sm_90.jsonl")

        def outcome(each):
            chooser = Chooser(popcorn.KERNELS[each.item.op].definition)
            popcorn.notices._given.clear()
            with warnings.catch_warnings(record=True) as given:
                warnings.simplefilter("always")
                try:
                    (impl,) = chooser.order(each.item.case, torch.device("cuda", 0), each.criteria)
                except popcorn.DispatchError as error:
                    return "refused" if "freeze again" in str(error) else str(error)
            return impl.name + ", warned" * any("freeze again" in str(w.message) for w in given)

        def expect(for_edited):
            outcomes = {each.item.op: outcome(each) for each in settings.frozen.choices}
            edited = ["cross_entropy", "gated_delta_rule", "geglu", "rms_norm", "rope", "softmax", "swiglu"]
            assert outcomes == dict.fromkeys(edited, for_edited) | {"gla": "popcorn"}, outcomes

        # Whether today's passes are fresh is for the release to check.
        popcorn.implementations.definition.OpDefinition.staleness = lambda *args: None
        expect("popcorn, warned")
        os.environ["POPCORN_SKIP_REPORTS"] = "1"
        expect("refused")
    """)
