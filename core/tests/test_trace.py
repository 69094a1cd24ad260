import json
import re
import threading

import pytest
import torch
from toy import inputs, new_op, store_times

import popcorn
from popcorn.evidence import lines
from popcorn.workload.items import read_workload

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning", "ignore::popcorn.FallbackWarning")
x, weight = inputs()
LINE = '{"op": "scale", "dims": {"rows": 8, "hidden": 64}, "dtype": "bf16", "grad": true}'


def test_a_trace_counts_calls_choices_and_fallbacks_of_every_thread(capsys, tmp_path):
    op = new_op("a")
    op.register("broken")(lambda x, weight, bias, gain: 1 / 0)
    store_times(op, torch=10, a=2, broken=1)
    with popcorn.trace(tmp_path / "work.jsonl") as trace:
        op(x, weight), op(x, weight, gain=3.0)
        op(x.double(), weight)
        torch.vmap(lambda x: op(x, weight))(x)
        thread = threading.Thread(target=op, args=(x, weight))
        thread.start()
        thread.join()
    op(x, weight)
    assert trace.choices == {"scale": {"a": 3, "torch": 2}}
    assert sorted(reason.split()[0] for reason in trace.fallbacks["scale"]) == ["broken", "calls", "no"]
    assert "a (3), torch (2)" in capsys.readouterr().out
    assert read_workload(tmp_path / "work.jsonl") == trace.cases and [item.calls for item in trace.cases] == [3, 1]


def test_a_trace_sees_calls_that_were_already_warm():
    op = new_op()
    op(x, weight)
    with popcorn.trace(quiet=True) as trace:
        op(x, weight)
    assert len(trace.cases) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_variable_appends_each_new_case_at_once(encoding, tmp_path, monkeypatch):
    op, path = new_op(), tmp_path / "work.jsonl"
    path.write_text(LINE.replace("bf16", "fp32").replace("true", "false"), encoding)
    monkeypatch.setenv("POPCORN_TRACE", str(path))
    op._router.look()
    for rows in (8, 9, 9):
        op(*inputs(rows))
    assert [(item.case.dims["..."], item.calls) for item in read_workload(path)] == [(8, 1), (9, 1)]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + LINE.encode() + b"\r\n\r\n",
        f"\n  \n{LINE}\r".encode(),
        LINE.encode("utf-16"),
        f"# the decoder\n{LINE}\n  // {LINE}\n".encode(),
        LINE.replace("8,", '"8",').replace("true", 'true, "calls": "1"').encode(),
        *(LINE.replace("bf16", word).encode() for word in ("BF16", "bfloat16", "torch.bfloat16", " Bf16")),
        LINE.replace('"dtype": "bf16"', '"dtypes": {"weight": "BF16", "x": "bf16"}').encode(),
        LINE.replace("true", '["weight", "x"]').replace("8,", "8.0,").encode(),
    ],
)
def test_a_workload_reads_alike_however_it_is_saved(content, tmp_path):
    new_op()
    (tmp_path / "clean").write_text(LINE)
    (tmp_path / "saved").write_bytes(content)
    (item,) = read_workload(tmp_path / "saved")
    assert [item] == read_workload(tmp_path / "clean")
    assert (item.case.dtypes, item.case.grad) == ({"x": "bfloat16", "weight": "bfloat16"}, ("x", "weight"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (LINE[:-1], "not JSON"),
        ("[1]", "one JSON object"),
        ("```json", "one JSON object"),
        ({"dims": {"rows": "4,096", "hidden": 4}}, "rows must be a whole number"),
        (LINE.replace('"grad"', '"dtype"'), "'dtype' is given twice"),
        ({"op": "scael"}, "did you mean scale"),
        ({"dtpye": "bf16"}, "did you mean dtype"),
        ({"dtype": "bf17"}, "unknown dtype 'bf17'"),
        ({"dtype": "int8"}, "must be a floating dtype"),
        ({"dtypes": {"x": "int64"}}, "argument 'x'"),
        ({"dims": {"rows": 8}}, "lacks hidden"),
        ({"dims": [8, 64]}, "must be an object"),
        ({"dims": {"rows": 0, "hidden": 4}}, "rows must be a whole number"),
        ({"dims": {"rows": True, "hidden": 4}}, "rows must be a whole number"),
        ({"dims": {"rows": 2**30, "hidden": 2**30}}, "over the limit"),
        ({"options": {"gain": -1}}, "argument 'gain'"),
        ({"grad": "yes"}, '"grad" must be'),
        ({"grad": ["bias"]}, "unknown floating tensor 'bias'"),
        ({"autocast": "fp32"}, "bf16 or fp16"),
        ({"options": {"gain": True}}, "gain must be a number, got true"),
        ({"calls": 0}, '"calls" must be'),
    ],
)
def test_a_bad_line_is_named_by_number(change, message, tmp_path):
    new_op()
    bad = change if isinstance(change, str) else json.dumps(json.loads(LINE) | change)
    (tmp_path / "work").write_text(f"{LINE}\r\n\r\n{bad}\r\n", newline="")
    with pytest.raises(popcorn.FileFormatError, match=f"work, line 3: .*{message}"):
        read_workload(tmp_path / "work")


@pytest.mark.parametrize(
    "long", ['"' + "a b" * 300_000 + '"', "[" * 100_000, "[" + "1," * 9999 + "1]", "9" * 9999], ids=len
)
def test_a_long_key_or_value_is_refused_anywhere_and_never_echoed(long, tmp_path):
    new_op()(x, weight)
    popcorn.freeze(path := tmp_path / "file")
    for text, read in [(path.read_text(), popcorn.load_frozen), (LINE, read_workload)]:
        for word in re.finditer(r'"[^"]*"|[\w.]+', text):
            path.write_text(text[: word.start()] + long + text[word.end() :])
            with pytest.raises(popcorn.FileFormatError, match=r"line \d") as refusal:
                read(path)
            assert len(str(refusal.value)) < len(str(path)) + 500


def test_an_empty_missing_or_oversized_workload_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MOST_BYTES", 100)
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "large").write_text(LINE * 2)
    for name, message in {"empty": "holds no case", "missing": "cannot read", "large": "over the limit"}.items():
        with pytest.raises(popcorn.FileFormatError, match=message):
            read_workload(tmp_path / name)
