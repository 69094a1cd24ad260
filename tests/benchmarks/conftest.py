import pytest


@pytest.fixture
def target(benchmark):
    """Prints a figure beside the most that it may be. Misses fail the benchmark once all its figures are out."""
    missed = []

    def target(what, value, most):
        benchmark.extra_info[what] = value
        print(line := f"\n{what}: {value:.2f} (target {most:g}){'' if value <= most else '  MISSED'}")
        missed.extend([] if value <= most else [line])

    yield target
    assert not missed, "".join(missed)
