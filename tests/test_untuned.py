"""A library's search for tiles is skipped: against Triton's own autotuner, with a stand-in for the compiled kernel."""

import sys
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from popcorn import KERNELS, Manifest
from popcorn.checks.untuned import skip_search
from popcorn.implementations import backends, untuned
from popcorn.implementations.implementation import Adapted

triton = pytest.importorskip("triton")
USUAL, FASTEST = (64, 4), (128, 8)


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(untuned, "everywhere", set())


def tuned_kernel(module, too_large=()):
    """An autotuner, and the list of what it launches."""

    def function(size):
        pass

    class Kernel:
        fn = staticmethod(function)

        def run(self, size, BLOCK, num_warps, **rest):
            seen.append((BLOCK, num_warps))
            if BLOCK in too_large:
                raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")

    def race(call, quantiles):
        call()
        return [1 / (seen[-1][0] * seen[-1][1])] * 3

    function.__module__, seen = module, []
    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block in (16, 64, 128) for warps in (2, 4, 8)]
    return triton.runtime.autotuner.Autotuner(Kernel(), ["size"], configs, ["size"], None, None, do_bench=race), seen


def launches(module, too_large=()):
    skip_search("library")
    tuner, seen = tuned_kernel(module, too_large)
    # The stand-in has no key for the disk, so a look there raises.
    tuner.cache_results = module.startswith("library")
    tuner.run(100)
    return seen


def test_the_named_library_compiles_one_middling_configuration_and_leaves_the_disk_alone():
    assert launches("library.norms") == [USUAL, USUAL]


def test_a_configuration_that_does_not_fit_gives_way_to_the_next():
    tried = launches("library.norms", too_large=(64,))
    assert tried[0] == USUAL and tried[-2:] == [(128, 4), (128, 4)]


def test_any_other_kernel_is_still_tuned():
    tried = launches("other")
    assert len(set(tried)) == 9 and tried[-1] == FASTEST


@pytest.fixture
def library(monkeypatch):
    """Its own function, a backend's adapter of it, and what its forward and backward kernels launch."""
    (forward, forwards), (backward, backwards) = tuned_kernel("library.ops"), tuned_kernel("library.ops")

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            forward.run(len(x))
            return x + 1

        @staticmethod
        def backward(ctx, upstream):
            backward.run(len(upstream))
            return upstream

    def adapter():
        manifest = Manifest("library", ("library",), "==1.0", ("cpu",), "", autotuned="library")
        return Adapted(manifest, "library", "ops:softmax", (), KERNELS["softmax"].spec)

    module = types.SimpleNamespace(softmax=lambda x: Function.apply(x).sin())
    monkeypatch.setitem(sys.modules, f"{backends.PACKAGE}.library.ops", module)
    monkeypatch.setattr(backends, "library_version", lambda distributions: "1.0")
    return types.SimpleNamespace(direct=Function.apply, adapter=adapter, forwards=forwards, backwards=backwards)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_dispatched_call_and_its_backward_never_search(library, reentrant):
    impl, x = library.adapter(), torch.ones(3, requires_grad=True)
    (impl.load()(x) if reentrant is None else checkpoint(impl.load(), x, use_reentrant=reentrant)).sum().backward()
    assert set(library.forwards) == set(library.backwards) == {USUAL}
    assert impl.library == "1.0+untuned" and impl.accepts_library("1.0")


def test_direct_calls_in_the_same_graph_search_and_neither_takes_the_others_choice(library):
    dispatched, x = library.adapter().load(), torch.ones(3, requires_grad=True)
    for _ in range(2):
        del library.forwards[:], library.backwards[:]
        library.direct(dispatched(library.direct(x))).sum().backward()
    assert library.forwards == library.backwards == [FASTEST, USUAL, FASTEST]


def test_a_call_that_raises_leaves_the_library_as_it_was(library):
    with pytest.raises(TypeError):
        library.adapter().load()(None)
    library.direct(torch.ones(3))
    assert library.forwards[-1] == FASTEST


def test_a_switch_lets_dispatched_calls_search_and_their_records_say_so(library, monkeypatch):
    monkeypatch.setenv("POPCORN_AUTOTUNE", "1")
    impl = library.adapter()
    impl.load()(torch.ones(3))
    assert library.forwards[-1] == FASTEST and impl.library == "1.0"
