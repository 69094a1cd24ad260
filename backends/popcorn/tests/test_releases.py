import pytest
from judging import small_case

from popcorn import KERNELS


@pytest.mark.parametrize(("version", "refused"), [("3.3.1", True), ("3.4.0+git5389ed7", False), (None, False)])
def test_a_kernel_is_kept_from_a_triton_that_cannot_compile_it(version, refused, monkeypatch):
    monkeypatch.setattr("popcorn.implementations.backends.library_version", lambda names: version)
    impl = KERNELS["gated_delta_rule"].definition.named("popcorn:triton")
    reasons = [refusal.reason for refusal in impl.limit_refusals(small_case("gated_delta_rule"))]
    assert ["needs Triton 3.4 or later" in reason for reason in reasons] == [True] * refused
