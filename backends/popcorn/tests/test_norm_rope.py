import pytest
import torch

from popcorn.declare.plan import usual_case
from popcorn.declare.samples import draw
from popcorn.kernels import norm_rope, rms_norm, rope
from popcorn.measure.judge import judge

DIMS = {"batch": 2, "q_heads": 3, "seq": 50, "head_dim": 18, "kv_heads": 1, "cos_batch": 1}


@pytest.mark.parametrize(
    ("dtype", "changes", "thorough"),
    [("bfloat16", {"seq": 2}, True), ("float32", {"cos_batch": 2}, False), ("float16", {"head_dim": 80}, False)],
)
def test_the_judge_passes_it(dtype, changes, thorough, triton_device):
    case = usual_case(norm_rope.spec, DIMS | changes, dtype, True, {"offset": 1.0})
    arguments = draw(norm_rope.spec, case, triton_device)
    verdict = judge(norm_rope.spec, norm_rope["popcorn:triton"], case, arguments, triton_device, thorough)
    assert verdict.status == "pass", verdict.reason


def test_the_reference_is_two_norms_and_a_rotation():
    given = draw(norm_rope.spec, usual_case(norm_rope.spec, DIMS, "float32", False), torch.device("cpu"))
    q, k = (rms_norm.reference(given[name], 1 + given[f"{name}_weight"], None, 0.1) for name in "qk")
    expected = rope.reference(q, k, given["cos"], given["sin"])
    torch.testing.assert_close(norm_rope.reference(**given | {"eps": 0.1, "offset": 1.0}), expected)
