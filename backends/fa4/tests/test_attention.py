"""FlashAttention-4's kernels run only on a GPU. Its own checks and its own reference run here."""

import inspect

import pytest
import torch
from judging import assert_passes, small_case

from popcorn import KERNELS
from popcorn.backends.fa4 import MANIFEST
from popcorn.declare.case import dtype_named
from popcorn.declare.plan import plan
from popcorn.declare.shapes import shape_of
from popcorn.implementations.backends import install_refusal

CPU = torch.device("cpu")
SMALL = {"batch": 2, "seq": 9, "kv_seq": 9, "total": 20, "q_heads": 4, "kv_heads": 2, "head_dim": 8}
OPTIONS = [{}, {"causal": True}, {"window_size": 3}, {"causal": True, "window_size": 1, "softmax_scale": 0.7}]


class AllCompiled(list):
    def __contains__(self, key):
        self.append(key)
        return True

    get = __contains__


@pytest.fixture
def hopper(monkeypatch):
    """The library chooses and checks its kernels for an H100, and lists them in place of compiling and launching."""
    from flash_attn.cute import interface

    monkeypatch.setenv("FLASH_ATTENTION_NUM_SMS", "132")
    monkeypatch.setattr(interface, "_get_device_arch", lambda: 90)
    monkeypatch.setattr(interface, "is_fake_mode", lambda: True)
    kernels = AllCompiled()
    for launcher in (each for each in vars(interface).values() if hasattr(each, "compile_cache")):
        monkeypatch.setattr(launcher, "compile_cache", kernels)
    return kernels


def run_without_data(name, case):
    op = KERNELS[name]
    arguments = {"sinks": None, **case.options}
    for param in op.spec.present(case):
        shape, dtype = shape_of(param.pattern, case.dims), dtype_named(case.dtypes[param.name])
        arguments[param.name] = torch.empty(shape, dtype=dtype, device="meta", requires_grad=param.name in case.grad)
    output = op.spec.call(op.definition.named("fa4").load(), arguments)
    assert (output.shape, output.dtype) == (arguments["q"].shape, arguments["q"].dtype)
    if case.grad:
        torch.autograd.grad(output, [arguments[each] for each in case.grad], output.detach())


def test_the_pinned_version_is_the_supported_one():
    assert install_refusal(MANIFEST) is None


@pytest.mark.parametrize("name", ["attn", "attn_varlen"])
def test_the_library_takes_every_planned_case_and_width_that_the_limits_allow(name, hopper):
    impl = KERNELS[name].definition.named("fa4")
    cases = [item.case for item in plan(KERNELS[name].spec, "cuda") if not item.case.autocast]
    cases += [small_case(name, SMALL | {"head_dim": width}, causal=True) for width in range(8, 272, 4)]
    allowed = [case for case in cases if not impl.limit_refusals(case)]
    assert len(allowed) > len(cases) / 2
    for case in allowed:
        hopper.clear()
        run_without_data(name, case)
        assert len(hopper) >= (4 if case.grad else 1), case


@pytest.mark.parametrize(("width", "dtype"), [(12, "bfloat16"), (264, "bfloat16"), (64, "float32")])
def test_the_library_refuses_what_the_limits_refuse(width, dtype, hopper):
    case = small_case("attn", SMALL | {"head_dim": width}, dtype)
    assert KERNELS["attn"].definition.named("fa4").limit_refusals(case)
    with pytest.raises(AssertionError, match=r"not supported on SM90|inputs must be"):
        run_without_data("attn", case)


@pytest.fixture
def library_reference(monkeypatch):
    """Puts the reference that the library tests its kernels against behind the real functions' signatures."""
    from flash_attn.cute.testing import attention_ref

    from popcorn.backends.fa4 import attention

    def behind(function):
        def run(*args, **kwargs):
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            given = bound.arguments
            q, k, v = (given[name].float() for name in "qkv")
            # That reference has only the default scale.
            if given["softmax_scale"] is not None:
                q = q * given["softmax_scale"] * q.shape[-1] ** 0.5
            options = {name: given[name] for name in ("causal", "window_size", "softcap", "learnable_sink")}
            if "cu_seqlens_q" not in given:
                return attention_ref(q, k, v, **options)[0].to(given["q"].dtype), None
            queries, keys = (given[name].diff().tolist() for name in ("cu_seqlens_q", "cu_seqlens_k"))
            pieces = zip(q[None].split(queries, 1), k[None].split(keys, 1), v[None].split(keys, 1), strict=True)
            return torch.cat([attention_ref(*piece, **options)[0][0] for piece in pieces]).to(given["q"].dtype), None

        return run

    for name in ("flash_attn_func", "flash_attn_varlen_func"):
        monkeypatch.setattr(attention, name, behind(getattr(attention, name)))


@pytest.mark.parametrize("options", [*OPTIONS, {"softcap": 1.5}, {"causal": True, "sinks": True}])
def test_the_options_mean_to_the_library_what_they_mean_here(options, library_reference):
    for seq in (1, 5, 9, 14):
        assert_passes("attn", "fa4", small_case("attn", SMALL | {"seq": seq}, grad=False, **options), CPU)
    assert_passes("attn_varlen", "fa4", small_case("attn_varlen", SMALL, grad=False, **options), CPU)


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0), reason="needs Hopper")
@pytest.mark.parametrize("name", ["attn", "attn_varlen"])
def test_the_kernels_pass(name):
    case = small_case(name, tokens=300, causal=True)
    assert_passes(name, "fa4", case, torch.device("cuda", 0), thorough=True)
