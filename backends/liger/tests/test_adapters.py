"""The adapters against the real library, as far as Triton's interpreter runs it. The shipped records cover the rest."""

import importlib.util
import os

import pytest

from popcorn import KERNELS
from popcorn.backends.liger import MANIFEST
from popcorn.declare.plan import usual_case
from popcorn.declare.samples import draw
from popcorn.measure.judge import judge

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DIMS = {
    "rope": {"batch": 1, "q_heads": 2, "seq": 3, "head_dim": 8, "kv_heads": 1, "cos_batch": 1},
    "cross_entropy": {"...": 5, "vocab": 24},
    "linear_cross_entropy": {"...": 5, "hidden": 8, "vocab": 24},
    "swiglu": {"...": 5, "hidden": 24},
}


@pytest.fixture
def liger(triton_device):
    from liger_kernel.transformers import functional

    return functional


def verdict_on(name, function, device):
    spec = KERNELS[name].spec
    case = usual_case(spec, DIMS[name], "float32", grad=True)
    return judge(spec, function, case, draw(spec, case, device), device, thorough=True)


def test_the_judge_sees_liger_overwrite_its_inputs(liger, triton_device):
    for name, function, finding in [
        ("swiglu", liger.liger_swiglu, "the backward overwrites its input a"),
        ("rope", liger.liger_rope, "the forward overwrites its input k"),
        ("cross_entropy", lambda x, y, *rest: liger.liger_cross_entropy(x, y), "forward overwrites its input logits"),
    ]:
        verdict = verdict_on(name, function, triton_device)
        assert verdict.breach and finding in verdict.reason, verdict.reason


@pytest.mark.parametrize("name", DIMS)
def test_the_adapter_guards_against_it(name, liger, triton_device):
    verdict = verdict_on(name, KERNELS[name]["liger"], triton_device)
    assert verdict.status == "pass", verdict.reason


@pytest.mark.parametrize("op", [adapter.op for adapter in MANIFEST.adapters])
def test_every_entry_point_exists_in_the_pinned_library(op, liger):
    assert "liger" in KERNELS[op].available_backends()
    assert KERNELS[op].definition.named("liger").load().__name__ == op


@pytest.mark.skipif("TEST_SRCDIR" not in os.environ, reason="only Bazel isolates a backend")
def test_no_other_backend_is_in_this_environment():
    assert not importlib.util.find_spec("quack") and not importlib.util.find_spec("popcorn.backends.popcorn")
