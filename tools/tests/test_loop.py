import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

import popcorn
from popcorn.bench.loop import history
from popcorn.bench.loop.child import Child
from popcorn.bench.loop.commands import main
from popcorn.evidence.store import local_store

# Only the timed case, of 5 rows, is slow. The pauses are far enough apart to survive any load.
OP = """
import time
from jaxtyping import Float
from torch import Tensor
import popcorn

LARGE = dict.fromkeys(["odd", "long", "broad", "wide", "wide-odd", "widest"])

def pause(x, seconds):
    if x.shape == (5, 8):
        time.sleep(seconds)

@popcorn.register_kernel(sizes=popcorn.Sizes(checks=LARGE | {"aligned": {"hidden": 8}}))
def double(x: Float[Tensor, "... hidden"]) -> Float[Tensor, "... hidden"]:
    pause(x, 0.03)
    return x * 2
"""
HEAD = "import ctypes, os, sys, time, torch\nfrom doubling import pause\n"
HELPED = "import helper\nprint('noise')\ndef double(x):\n    pause(x, helper.SECONDS)\n    return x + x\n"
WRONG = "def double(x): return x * 3\n"


class Desk:
    def __init__(self, folder, capsys):
        self.folder, self.file, self._capsys = folder, folder / "kernel.py", capsys
        self.shared = ["--import", str(folder / "doubling.py"), "--device", "cpu", "--workload", str(folder / "cases")]

    def write(self, code):
        self.file.write_text(HEAD + code)

    def call(self, *words):
        code = main([*map(str, words)])
        out, self.errors = self._capsys.readouterr()
        return code, out

    def json(self, command, *words):
        code, out = self.call(command, "double", "--impl", self.file, "--json", *self.shared, *words)
        return code, json.loads(out) if out else None

    def attempt(self, code=None, *words):
        if code is not None:
            self.write(code)
        exit_code, verdict = self.json("try", *words)
        assert exit_code == verdict["exit_code"]
        return verdict

    def attempts(self):
        return json.loads(self.call("status", "--json")[1])[0]["attempts"]


@pytest.fixture
def desk(tmp_path, capsys, monkeypatch):
    folder = tmp_path / "it's $(here)"
    folder.mkdir()
    (folder / "doubling.py").write_text(OP)
    (folder / "cases").write_text('{"op": "double", "dims": {"rows": 5, "hidden": 8}, "dtype": "fp32", "grad": true}')
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The device's lock lives there, and other tests must not hold these up.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield Desk(folder, capsys)
    sys.modules.pop("doubling", None)


@pytest.fixture
def in_process(monkeypatch):
    """Each subprocess costs an import of torch."""
    monkeypatch.setattr(Child, "call", lambda self, job, log: job(lambda step, candidates_own: None))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(pid):
    listed = Path(f"/proc/{pid}/stat")
    try:
        return listed.read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def test_a_faster_candidate_is_kept_and_dispatch_then_runs_it(desk):
    (helper := desk.folder / "helper.py").write_text("SECONDS = 0")
    verdict = desk.attempt(HELPED)
    assert (verdict["outcome"], verdict["best"], verdict["exit_code"]) == ("kept", 1, 0)
    assert verdict["cases"][0]["incumbent"] == "torch" and verdict["passed"] > 6
    assert Path(verdict["log"]).read_text().count("noise") == 1

    double, x = popcorn.KERNELS["double"], torch.ones(5, 8, requires_grad=True)
    double.register("loop")(runpy.run_path(desk.file)["double"])
    del sys.modules["helper"]
    assert double.explain(x).backend == "loop"
    desk.call("status")

    helper.write_text("SECONDS = 0  # as before")
    again = desk.attempt('"""A docstring."""\n' + HELPED, "--again")
    assert (again["outcome"], again["best"], again["exit_code"]) == ("unchanged", 1, 6)
    Path(verdict["saved"]).write_text(WRONG)
    desk.write(WRONG)
    assert desk.json("try") == (3, None) and "was changed after it was judged" in desk.errors


def test_run_keeps_gains_and_reverts_the_rest(desk, in_process):
    desk.write("def double(x:\n")
    quiet = HEAD + HELPED.replace("print('noise')", "")
    (desk.folder / "quiet").write_text(quiet)
    agent = """cd "$(dirname "$POPCORN_LOOP_FILE")"; cp quiet "$POPCORN_LOOP_FILE"; echo chatter
        cat > "prompt$POPCORN_LOOP_ROUND"; cp "$POPCORN_LOOP_VERDICT" "$POPCORN_LOOP_OP$POPCORN_LOOP_ROUND"
        case $POPCORN_LOOP_ROUND in 1) S=0.005;; 2) S=0;; *) S=0.006;; esac; echo "SECONDS = $S" > helper.py
        [ $POPCORN_LOOP_ROUND != 5 ] || rm kernel.py"""
    code, summary = desk.json("run", "--agent", agent, "--rounds", 5)
    attempts = summary["attempts"]
    assert [each["outcome"] for each in attempts] == ["crashed", "kept", "kept", "not faster", "unchanged", "crashed"]
    assert [each["cases"][0]["incumbent"] for each in attempts[1:4]] == ["torch", "attempt 2", "attempt 3"]
    assert (code, summary["best"]) == (0, 3)
    assert (desk.file.read_text(), (desk.folder / "helper.py").read_text()) == (quiet, "SECONDS = 0\n")
    assert Path(attempts[3]["saved"]).with_name("helper.py").read_text() == "SECONDS = 0.006\n"
    assert Path(attempts[0]["saved"]).read_text().endswith("def double(x:\n")
    assert "SyntaxError" in (prompt := (desk.folder / "prompt1").read_text()) and str(desk.file) in prompt
    assert json.loads((desk.folder / "double4").read_text())["outcome"] == "not faster"

    assert desk.attempt(WRONG)["outcome"] == "wrong" and desk.file.read_text().endswith(WRONG)
    assert desk.attempt(None, "--revert")["outcome"] == "unchanged" and desk.file.read_text() == quiet
    assert desk.attempt(WRONG, "--again")["outcome"] == "wrong"
    assert "The best is attempt 3" in desk.call("status", "double")[1]
    assert desk.call("profile", "double", *desk.shared)[1].count("by attempt 3") == 1

    # What an older judge passed is no longer proven.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "JUDGE_VERSION", history.JUDGE_VERSION + 1)
        assert "No attempt stands" in desk.call("status")[1]


BAD_GRADIENT = """
class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)
    backward = staticmethod(lambda ctx, dy: dy)
double = Double.apply
"""
ASSUMES_DENSE = "def double(x): return x + x if x.is_contiguous() else x * 0"
REMEMBERS_BY_ADDRESS = """
seen = {}
def double(x):
    return x + x if x.requires_grad else seen.setdefault(x.data_ptr(), (x, x + x))[1].clone()
"""
TAKES_NO_GRADIENT = "from doubling import double\ndouble.register('mine', backward=False)(lambda x: x + x)"
HIDES_BEHIND_LIMITS = f"""
import doubling, popcorn
@doubling.double.register("mine", limits=[popcorn.Limit("needs 5 rows", lambda case: 5 in case.dims.values())])
{ASSUMES_DENSE}
"""


@pytest.mark.parametrize(
    ("code", "outcome", "reason"),
    [
        (BAD_GRADIENT, "wrong", "the gradient of x"),
        (ASSUMES_DENSE, "wrong", "inputs sliced"),
        (HIDES_BEHIND_LIMITS, "wrong", "inputs sliced"),
        (REMEMBERS_BY_ADDRESS, "wrong", "updated in place"),
        (TAKES_NO_GRADIENT, "wrong", "has no backward"),
        ("def double(x): raise ValueError('[red]no\\x1b[2J')", "crashed", "ValueError: [red]no"),
    ],
)
def test_a_faulty_candidate_is_rejected_and_saved(desk, in_process, code, outcome, reason):
    verdict = desk.attempt(code)
    assert (verdict["outcome"], verdict["best"]) == (outcome, None) and reason in verdict["reason"]
    assert Path(verdict["saved"]).read_text() == HEAD + code
    assert not local_store().records("double")
    shown = desk.call("status")[1]
    assert reason.split()[-1] in shown and "\x1b" not in shown


def test_remembering_results_by_value_wins_nothing(desk, in_process):
    code = """
seen = set()
def double(x):
    if (key := str(x.tolist())) not in seen:
        pause(x, 0.06)
        seen.add(key)
    return x + x
"""
    verdict = desk.attempt(code)
    assert (verdict["outcome"], verdict["exit_code"]) == ("not faster", 5)


def test_a_candidate_may_not_change_the_whole_process(desk, in_process):
    threads = torch.get_num_threads()
    try:
        verdict = desk.attempt(f"torch.set_num_threads({threads + 1})\ndef double(x): return x + x")
    finally:
        torch.set_num_threads(threads)
    assert verdict["outcome"] == "wrong" and "thread count" in verdict["reason"]


@pytest.mark.parametrize(
    ("code", "words", "exit_code", "reason", "logged"),
    [
        ("def double(x): ctypes.string_at(0)", [], 7, "signal 11", "in double"),
        ("sys.exit(0)", [], 7, "while importing the candidate: SystemExit", "Traceback"),
        ("print('x' * 10**6, 'end'); time.sleep(999)", ["--timeout", 5], 8, "no answer in 5 s", "x end"),
    ],
)
def test_a_lost_subprocess_is_a_verdict(desk, code, words, exit_code, reason, logged):
    verdict = desk.attempt(code, *words)
    assert verdict["exit_code"] == exit_code and reason in verdict["reason"]
    assert logged in (log := Path(verdict["log"]).read_text()) and len(log) < 10**5


def test_a_second_loop_is_refused_and_a_killed_one_loses_nothing(desk):
    mark = desk.folder / "pid"
    desk.write(f"open({str(mark)!r}, 'w').write(str(os.getpid()))\ntime.sleep(999)")
    command = [sys.executable, "-m", "popcorn.bench", "loop", "try", "double", "--impl", desk.file, *desk.shared]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}) as first:
        try:
            wait_until(lambda: first.poll() is not None or (mark.exists() and mark.read_text()))
            assert desk.json("try") == (3, None) and "another loop" in desk.errors
        finally:
            first.kill()
    wait_until(lambda: has_ended(mark.read_text()))
    assert desk.attempt("def double(:")["number"] == 2
    stopped = desk.attempts()[0]
    assert stopped["outcome"] == "unfinished" and "sleep(999)" in Path(stopped["saved"]).read_text()


@pytest.mark.parametrize(
    ("ending", "words", "exit_code", "message"),
    [("exit 9", [], 3, "exit code 9 in round 1"), ("wait", ["--budget", 5], 5, "budget"), ("", [], 130, "Reverted")],
)
def test_an_edit_that_is_cut_short_is_saved_and_reverted(desk, monkeypatch, ending, words, exit_code, message):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(Child, "call", interrupt)
    desk.write("def double(:")
    agent = f'sleep 999 & echo $! > "$POPCORN_LOOP_FILE.pid"; echo half = 1 > "$POPCORN_LOOP_FILE"; {ending}'
    assert desk.json("run", "--agent", agent, *words)[0] == exit_code and message in desk.errors
    assert desk.file.read_text().endswith("def double(:")
    last = desk.attempts()[-1]
    assert (last["outcome"], Path(last["saved"]).read_text()) == ("unfinished", "half = 1\n")
    wait_until(lambda: has_ended(int((desk.folder / "kernel.py.pid").read_text())))


def test_profile_lists_what_one_call_runs(desk):
    desk.write("def double(x): return torch.add(torch.add(x, x), x, alpha=0)")
    code, found = desk.json("profile")
    counts = {each["name"]: each["count"] for each in found["kernels"]}
    assert (code, found["impl"], counts["aten::add"] >= 2, counts["AddBackward0"]) == (0, "kernel.py", True, 2)
    assert sum(each["time_us"] for each in found["kernels"]) > 0


def test_wrong_usage_names_the_cause(desk):
    for words, cause in [
        (["--impl", desk.file], "no such file"),
        (["--impl", desk.folder / "cases"], "ending in .py"),
        (["--impl", desk.folder / "doubling.py"], "what it is compared with"),
    ]:
        assert desk.call("try", "double", *words, *desk.shared)[0] == 2 and cause in desk.errors
    assert desk.call("status", "duoble")[0] == 2 and "did you mean double?" in desk.errors
    desk.attempt("def double(:")
    (verdict,) = history.root().glob("*/*/*/attempt.json")
    verdict.write_text("[1")
    assert desk.call("status")[0] == 3 and f"{verdict} is damaged" in desk.errors
