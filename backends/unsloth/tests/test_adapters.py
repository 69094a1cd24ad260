"""The adapters on Unsloth's real kernel files. Its package is never initialised: that needs a GPU and gigabytes."""

import importlib.util
import sys
from unittest import mock

import packaging.version
import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS
from popcorn.backends.unsloth import MANIFEST
from popcorn.declare.samples import draw
from popcorn.implementations.backends import install_refusal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DIMS = {
    "rms_norm": {"normalized_shape": 24},
    "layer_norm": {"normalized_shape": 24},
    "swiglu": {"hidden": 24},
    "geglu": {"hidden": 24},
    "rope": {"batch": 2, "seq": 2, "q_heads": 2, "kv_heads": 1, "head_dim": 10},
    "cross_entropy": {"vocab": 24},
}
# What the kernel files import for quantisation and for patching models. The six kernels use none of it.
UNUSED = (
    "transformers.models.llama.modeling_llama",
    "transformers.models.mllama.modeling_mllama",
    "unsloth_zoo.loss_utils",
    "unsloth_zoo.patching_utils",
    "unsloth.bnb_availability",
    "unsloth.kernels.fp8",
    "unsloth.kernels.int4_packed",
    "unsloth.kernels.nvfp4",
)


def uninitialised(name):
    """A package whose modules can be imported, though its __init__.py has not run."""
    return importlib.util.module_from_spec(importlib.util.find_spec(name))


@pytest.fixture
def device(triton_device):
    machine = mock.Mock(DEVICE_TYPE="cuda", DEVICE_TYPE_TORCH="cuda", DEVICE_COUNT=0, is_hip=lambda: False)
    stand_ins = {name: mock.Mock(LlamaRMSNorm=object, MllamaTextRMSNorm=object) for name in UNUSED}
    stand_ins |= {"unsloth.device_type": machine, "unsloth_zoo.utils": mock.Mock(Version=packaging.version.Version)}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("unsloth", "unsloth.kernels"):
            patch.setitem(sys.modules, name, uninitialised(name))
        for name, module in stand_ins.items():
            patch.setitem(sys.modules, name, module)
        for adapter in MANIFEST.adapters:
            KERNELS[adapter.op].definition.named("unsloth").load()
    if triton_device.type == "cpu":
        # Unsloth keeps its own name for tl.cast, which the interpreter's patching does not reach.
        loss = sys.modules["unsloth.kernels.cross_entropy_loss"]
        loss.triton_cast = lambda *arguments: loss.tl.cast(*arguments)
    return triton_device


def test_the_pinned_version_is_the_supported_one():
    assert install_refusal(MANIFEST) is None


def test_no_adapter_is_loaded_unasked():
    for adapter in MANIFEST.adapters:
        op = KERNELS[adapter.op]
        assert "POPCORN_UNSLOTH=1" in op.definition.named("unsloth").withheld()
        op.explain(**draw(op.spec, small_case(op.name), torch.device("cpu")))
    assert "unsloth" not in sys.modules


@pytest.mark.parametrize("name", [adapter.op for adapter in MANIFEST.adapters])
def test_it_survives_every_hazard(name, device):
    assert_passes(name, "unsloth", small_case(name, DIMS[name], tokens=3), device, thorough=True)


@pytest.mark.parametrize(
    ("name", "dims", "changes"),
    [
        ("rms_norm", {}, {"bias": True}),
        ("layer_norm", {}, {"bias": True}),
        ("rope", {"cos_batch": 2}, {}),
        ("cross_entropy", {}, {"reduction": "none", "ignore_index": 0}),
        ("cross_entropy", {}, {"reduction": "sum", "softcap": 2.5}),
    ],
    ids=str,
)
def test_it_honours_the_options(name, dims, changes, device):
    assert_passes(name, "unsloth", small_case(name, DIMS[name] | dims, **changes), device)


def test_a_vocabulary_wider_than_a_block_is_summed_in_chunks(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    assert_passes("cross_entropy", "unsloth", small_case("cross_entropy", {"vocab": 65537}, tokens=3), device)
