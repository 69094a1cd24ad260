"""The stand-in for torch's attention function, against torch's."""

import pytest
import torch
import torch.nn.functional as F

import popcorn
from popcorn.nn.functional import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
QUERY = (2, 4, 7, 8)


def results(function, shapes, **options):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in (*shapes, shapes[-1], shapes[-1])[:3]]
    output = function(*leaves, **options)
    return output, *torch.autograd.grad(output, leaves, torch.randn(output.shape).to(output.dtype))


@pytest.mark.parametrize(
    ("shapes", "options", "dispatched"),
    [
        ([QUERY], {}, True),
        ([QUERY], {"is_causal": True, "scale": 0.9}, True),
        ([QUERY, (2, 4, 11, 8)], {"is_causal": True}, True),
        ([(2, 4, 1, 8), QUERY], {"is_causal": True}, True),
        ([QUERY, (2, 2, 5, 8)], {"enable_gqa": True}, True),
        ([QUERY, (2, 4, 5, 8)], {"is_causal": True}, False),
        ([QUERY], {"attn_mask": torch.arange(7)[None] % 3 == 0}, False),
        ([QUERY], {"dropout_p": 0.5}, False),
        ([QUERY], {"scale": -0.5}, False),
        ([QUERY, (1, 1, 7, 8)], {}, False),
        ([QUERY, QUERY, (2, 4, 7, 3)], {}, False),
        ([QUERY[1:]], {}, False),
        ([(2, 4, 0, 8), QUERY], {}, False),
    ],
)
def test_it_gives_what_torch_gives(shapes, options, dispatched):
    with popcorn.trace(quiet=True) as trace:
        found = results(scaled_dot_product_attention, shapes, **options)
    torch.testing.assert_close(found, results(F.scaled_dot_product_attention, shapes, **options))
    assert ("attn" in trace.choices) == dispatched and found[0].is_contiguous()


def test_it_refuses_what_torch_refuses_and_follows_autocast():
    q, k = torch.randn(QUERY), torch.randn(QUERY).bfloat16()
    for wrong in (k, q[:, :2]):
        with pytest.raises(RuntimeError, match=r"same dtype|must match"):
            scaled_dot_product_attention(q, wrong, wrong)
    with torch.autocast("cpu"):
        torch.testing.assert_close(scaled_dot_product_attention(q, k, k), F.scaled_dot_product_attention(q, k, k))


def test_it_compiles_whole():
    compiled = torch.compile(scaled_dot_product_attention, backend="eager", fullgraph=True)
    shapes = [QUERY, (2, 4, 9, 8)]
    expected = results(F.scaled_dot_product_attention, shapes, is_causal=True)
    torch.testing.assert_close(results(compiled, shapes, is_causal=True), expected)
