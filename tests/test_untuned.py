"""`fill --untuned` against Triton's own autotuner, with a stand-in for the compiled kernel."""

import pytest

from popcorn.checks.untuned import skip_search

triton = pytest.importorskip("triton")
Autotuner = triton.runtime.autotuner.Autotuner


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    for name in ("prune_configs", "_bench", "check_disk_cache"):
        monkeypatch.setattr(Autotuner, name, getattr(Autotuner, name))
    skip_search.__wrapped__("library")


def launches(module, too_large=()):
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
    # The stand-in has no key for the disk, so a look there raises.
    tuner = Autotuner(Kernel(), ["size"], configs, ["size"], None, None, do_bench=race)
    tuner.cache_results = module.startswith("library")
    tuner.run(100)
    return seen


def test_the_named_library_compiles_one_middling_configuration_and_leaves_the_disk_alone():
    assert launches("library.norms") == [(64, 4), (64, 4)]


def test_a_configuration_that_does_not_fit_gives_way_to_the_next():
    tried = launches("library.norms", too_large=(64,))
    assert tried[0] == (64, 4) and tried[-2:] == [(128, 4), (128, 4)]


def test_any_other_kernel_is_still_tuned():
    tried = launches("other")
    assert len(set(tried)) == 9 and tried[-1] == (128, 8)
