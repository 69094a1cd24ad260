from collections import defaultdict
from dataclasses import replace

import pytest
import toy

from popcorn.bench.cli import main
from popcorn.evidence.store import Store
from popcorn.kernels import softmax, swiglu

GPU = {"device": "Made-up GPU", "model": "Made-up GPU", "arch": "sm_1"}
README = "before ×\r\n<!-- counts -->\nold\n<!-- /counts -->\r\nafter\n".encode()


def record(op, impl, **fields):
    return toy.record(op, impl, **{"place": GPU, "dtype": "bfloat16", "grad": True} | fields)


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    store = Store(tmp_path / "shipped")
    monkeypatch.setattr("popcorn.bench.support.documents.shipped_store", lambda: store)
    monkeypatch.setattr("popcorn.bench.support.documents.built_in_modules", lambda: ["softmax", "swiglu"])
    (tmp_path / "README.md").write_bytes(README)
    return store


@pytest.fixture
def write(shipped, tmp_path):
    """Gives the README's text, and the page's table as {op: {backend: state}}."""

    def write(*records):
        shipped.append(records)
        assert main(["matrix", "--write", str(tmp_path)]) == 0
        page, table = (tmp_path / "docs" / "support.md").read_text(), defaultdict(dict)
        for backend, state, ops in (line.strip("| ").split(" | ") for line in page.split("\n\n")[-1].splitlines()[2:]):
            for op, *failed in map(str.split, ops.split(", ")):
                table[op][backend] = " ".join([state, *failed])
        return (tmp_path / "README.md").read_text(), table

    return write


@pytest.mark.parametrize(
    ("runs", "cell"),
    [
        ([{}], "pass"),
        ([{"grad": False}], "forward only"),
        ([{}, {"rows": 9, "status": "fail"}, {"rows": 10, "status": "oom"}], "pass (1/2)"),
        ([{"grad": False}, {"status": "crash"}], "forward only (1/2)"),
        ([{"thorough": False}, {"rows": 9, "status": "timeout"}], "fail (1/2)"),
        ([{}, {"rows": 9, "status": "fail", "breach": True}], "fail (1/2)"),
        ([{"status": "oom"}], "unmeasured"),
        ([{"thorough": False}], "unmeasured"),
    ],
)
def test_a_cell_says_what_its_records_prove(runs, cell, write):
    assert write(*(record(softmax, "popcorn", **fields) for fields in runs))[1]["softmax"]["popcorn"] == cell


def test_stale_and_cpu_records_prove_nothing_and_no_adapter_is_not_unmeasured(write):
    stale = record(softmax, "popcorn")
    stale = replace(stale, fingerprints=stale.fingerprints._replace(reference="old"))
    readme, table = write(stale, record(softmax, "liger", place=None), record(softmax, "torch"))
    assert table["softmax"]["popcorn"] == table["softmax"]["liger (never run)"] == "unmeasured"
    assert "quack (never run)" in table["softmax"].keys() - table["swiglu"].keys()
    assert "Of 2 ops, 0 have" in readme and "| liger | 2 | 0 (never run on a GPU) |" in readme


def test_inductor_counts_only_where_no_other_kernel_passes(write):
    readme, table = write(
        record(softmax, "inductor"), record(swiglu, "inductor"), record(swiglu, "popcorn", grad=False)
    )
    assert table["swiglu"]["inductor"] == "pass"
    assert "Of 2 ops, 2 have" in readme and "and 1 of those forward and backward in bf16" in readme
    assert "Inductor adds that for 1 more" in readme
    assert "| inductor | 2 | 1 (" in readme and "| popcorn | 2 | 1 |" in readme
    assert "and 1 of those" in write(record(swiglu, "popcorn", dtype="float32"))[0]
    assert "and 2 of those" in write(record(swiglu, "popcorn"))[0]


def test_check_fails_until_both_files_are_current_and_writes_nothing(write, shipped, tmp_path, capsys):
    check, readme = ["matrix", "--check", str(tmp_path)], tmp_path / "README.md"
    assert main(check) == 1 and readme.read_bytes() == README and not (tmp_path / "docs").exists()
    write(record(softmax, "popcorn"))
    head, _, tail = README.partition(b"old\n")
    assert readme.read_bytes().startswith(head + b"Of 2 ops, 1 have") and readme.read_bytes().endswith(b"|\n" + tail)
    assert main(check) == 0
    capsys.readouterr()
    shipped.append([record(softmax, "popcorn", rows=9, status="fail")])
    assert main(check) == 1
    complaint = capsys.readouterr().err
    assert "support.md does not match" in complaint and "README" not in complaint
    assert main(["matrix"]) == 0 and "pass (1 of 2 failed)" in capsys.readouterr().out


@pytest.mark.parametrize("text", [b"no markers", b"<!-- /counts --><!-- counts -->", README * 2])
def test_a_readme_without_one_pair_of_markers_is_refused_untouched(text, shipped, tmp_path, capsys):
    (tmp_path / "README.md").write_bytes(text)
    assert main(["matrix", "--write", str(tmp_path)]) == 2 and "needs one <!-- counts -->" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_bytes() == text and not (tmp_path / "docs").exists()


def test_damaged_evidence_is_an_error_and_not_a_lower_count(shipped, tmp_path, capsys):
    shipped.append([record(softmax, "popcorn")])[0].write_bytes(b"torn")
    assert main(["matrix", "--write", str(tmp_path)]) == 1 and "is damaged" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_bytes() == README
