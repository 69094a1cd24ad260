"""FlashQLA's kernels run only on a GPU. Its own Python runs here, and the adapter's arithmetic around a stand-in."""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS, ArgumentError
from popcorn.backends.flash_qla import MANIFEST
from popcorn.declare.samples import draw
from popcorn.implementations.backends import install_refusal
from popcorn.measure.trial import as_outputs

NAME, CPU = "gated_delta_rule", torch.device("cpu")
OP = KERNELS[NAME]
DIMS = {"batch": 2, "seq": 3, "heads": 1, "value_heads": 2, "key_dim": 17, "value_dim": 8}
STATES = {"initial_state": True, "output_final_state": True}
OPTIONS = [{}, {"softmax_scale": 0.0}, STATES | {"normalize_qk": True, "cu_seqlens": True, "softmax_scale": -0.3}]
ON_GPU = torch.cuda.is_available() and importlib.util.find_spec("tilelang") is not None
on_cpu = pytest.mark.skipif(ON_GPU, reason="the library itself is judged")


def case_with(dims=None, **changes):
    return small_case(NAME, DIMS | (dims or {}), **changes)


@pytest.fixture(scope="module")
def adapter():
    """The library's Python as on an H100, with a TileLang whose kernels do nothing."""
    tilelang = mock.MagicMock(cdiv=lambda a, b: (a + b - 1) // b)
    tilelang.jit = lambda *args, **options: lambda builder: lambda *args, **options: lambda *tensors: None
    tilelang.contrib.nvcc.get_target_compute_version.return_value = "9.0"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tilelang", tilelang)
        patch.setitem(sys.modules, "tilelang.language", tilelang.language)
        patch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=132))
        patch.setattr(torch, "compile", lambda function: function)
        return importlib.import_module("popcorn.backends.flash_qla.recurrence")


@pytest.fixture
def handed(adapter, monkeypatch):
    """Puts the reference in the library's place, and lists the calls by the library's names."""
    calls, signature = [], inspect.signature(adapter.chunk_gated_delta_rule)

    def stand_in(*args, **kwargs):
        calls.append(given := signature.bind(*args, **kwargs).arguments)
        inputs = (given[name] for name in ("q", "k", "v", "g", "beta", "scale", "initial_state"))
        output, state = OP.reference(*inputs, True, given["cu_seqlens"], given["use_qk_l2norm_in_kernel"])
        return output, state if given["output_final_state"] else None

    monkeypatch.setattr(adapter, "chunk_gated_delta_rule", stand_in)
    return calls


def test_the_pinned_version_is_supported():
    assert install_refusal(MANIFEST) is None


@pytest.mark.parametrize(("capability", "lack"), [((9, 0), None), ((12, 0), None), ((11, 0), "compute capability")])
def test_it_names_the_cards_and_the_compiler_that_it_needs(capability, lack, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setenv("CUDA_HOME", "/cuda")
    assert lack in MANIFEST.needs["cuda"]() if lack else MANIFEST.needs["cuda"]() is None
    monkeypatch.setattr("os.environ", {"PATH": ""})
    monkeypatch.setattr("os.path.exists", lambda path: False)
    monkeypatch.setattr("popcorn.backends.flash_qla.installed_version", lambda names: None)
    assert (lack or "nvcc") in MANIFEST.needs["cuda"]()


@on_cpu
@pytest.mark.parametrize("changes", OPTIONS, ids=str)
@pytest.mark.parametrize("dims", [{}, {"key_dim": 128, "value_dim": 128}], ids=["narrow", "full"])
def test_the_librarys_own_checks_take_the_arguments_forward_and_backward(dims, changes, adapter, monkeypatch):
    given = draw(OP.spec, case := case_with(dims, **changes), CPU)
    leaves, expected = [given[name].requires_grad_() for name in case.grad], as_outputs(OP.reference(**given))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    # Its cache of tables asks whether a graph is being captured.
    library_torch = mock.Mock(wraps=torch, cuda=mock.Mock(is_current_stream_capturing=lambda: False))
    monkeypatch.setattr("flash_qla.utils.index.torch", library_torch)
    found = as_outputs(OP.spec.call(adapter.gated_delta_rule, given))
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    gradients = torch.autograd.grad(found, leaves, [torch.ones_like(each) for each in found])
    assert [each.shape for each in gradients] == [each.shape for each in leaves]


@on_cpu
@pytest.mark.parametrize("changes", OPTIONS, ids=str)
def test_padding_and_scales_change_no_result(changes, handed):
    assert_passes(NAME, "flash_qla", case_with(**changes), CPU)
    assert {call[name].shape[-1] for call in handed for name in "qkv"} == {128}
    assert all(call["scale"] and not call["auto_cp"] for call in handed)


@on_cpu
@pytest.mark.parametrize("resumed", [False, True])
def test_the_library_sees_no_empty_sequence_and_no_stale_boundaries(resumed, adapter, handed):
    given = draw(OP.spec, case_with(cu_seqlens=True, **STATES | {"initial_state": resumed}), CPU)
    for edges in [0, 0, 2, 6], [0, 4, 4, 6], [0, 1, 5, 6]:
        given["cu_seqlens"].copy_(torch.tensor(edges))
        torch.testing.assert_close(OP.spec.call(adapter.gated_delta_rule, given), OP.reference(**given))
    assert [call["cu_seqlens"].tolist() for call in handed] == [[0, 2, 6], [0, 4, 6], [0, 1, 5, 6]]
    with pytest.raises(ArgumentError, match="rise from 0 to 6"):
        OP.spec.call(adapter.gated_delta_rule, given | {"cu_seqlens": torch.tensor([0, 1, 5, 7])})


@pytest.mark.skipif(not ON_GPU, reason="needs a CUDA GPU and TileLang")
@pytest.mark.parametrize("changes", [OPTIONS[0], OPTIONS[2]], ids=str)
def test_it_passes_under_every_hazard(changes):
    case = case_with({"seq": 150, "key_dim": 128, "value_dim": 128}, **changes)
    assert_passes(NAME, "flash_qla", case, torch.device("cuda", 0), thorough=True)
