"""What people type for the built-in ops: names, options and workload lines."""

import json

import pytest
import torch

import popcorn
from popcorn.workload.items import read_workload

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


def test_a_misspelt_op_gets_the_nearest_in_a_short_message():
    with pytest.raises(KeyError, match=r"^unknown op 'rmsnorm': did you mean rms_norm\?$") as refusal:
        popcorn.KERNELS["rmsnorm"]
    assert refusal.value.args[0] == "rmsnorm" and popcorn.KERNELS.get("rmsnorm") is None
    with pytest.raises(AttributeError, match="did you mean rms_norm"):
        _ = popcorn.kernels.rmsnorm
    with pytest.raises(AttributeError) as refusal:
        getattr(popcorn.kernels, "z" * 8_000_000)
    assert len(str(refusal.value)) < 500


def test_true_is_no_window_even_where_one_is_warm():
    attn, q = popcorn.KERNELS["attn"], torch.randn(1, 4, 2, 8)
    attn(q, q, q, causal=True, window_size=1)
    with pytest.raises(popcorn.ArgumentError, match=r"window_size.*got True"):
        attn(q, q, q, causal=True, window_size=True)


def attention_line(folder, window, calls):
    dims = dict.fromkeys(popcorn.KERNELS["attn"].spec.dims, 8)
    fields = {"op": "attn", "dims": dims, "dtype": "bf16", "options": {"window_size": "N"}, "calls": "N"}
    (folder / "work").write_text(json.dumps(fields).replace('"N"', window, 1).replace('"N"', calls))
    return folder / "work"


@pytest.mark.parametrize("number", ["3", "3.0", '"3"'])
def test_a_whole_number_reads_alike_however_it_is_spelt(number, tmp_path):
    (item,) = read_workload(attention_line(tmp_path, number, number))
    assert repr((item.calls, item.case.options["window_size"])) == "(3, 3)"


def test_true_is_no_window_in_a_workload(tmp_path):
    with pytest.raises(popcorn.FileFormatError, match=r"line 1: .*window_size must be a number"):
        read_workload(attention_line(tmp_path, "true", "1"))
