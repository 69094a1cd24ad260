import ast
import itertools
import runpy

import pytest

from popcorn.evidence import adapter_fingerprint as static
from popcorn.evidence.live_fingerprint import LiveFingerprint
from popcorn.evidence.syntax import Canonical, digest

SOURCE = '''
import torch

BLOCK = 128
OTHER_BLOCK = 64


def twice(function):
    return lambda x: 2 * function(x)


def entry(x):
    """Documented."""
    return Kernel.apply(x) + 1  # commented


@twice
def helper(x):
    return x * BLOCK


class Kernel(torch.autograd.Function):
    @staticmethod
    def backward(ctx, gradient):
        return helper(gradient)


def another_op(x):
    return x * OTHER_BLOCK
'''
_numbers = itertools.count()


@pytest.fixture(params=["live", "static"])
def fingerprint(request, tmp_path, monkeypatch):
    def of(source):
        path = tmp_path / f"module_{next(_numbers)}.py"
        path.write_text(source)
        if request.param == "live":
            return LiveFingerprint(runpy.run_path(str(path))["entry"]).value
        module = static._Module(path)
        monkeypatch.setattr(static, "_module", {"popcorn.backends.toy": module}.get)
        return static.adapter_fingerprint("popcorn.backends.toy.entry")

    return of


@pytest.mark.parametrize(
    "edit", [("+ 1", "+ 2"), ("128", "256"), ("@twice\n", ""), ("2 * f", "3 * f"), ("(gradient)\n", "(-gradient)\n")]
)
def test_code_constants_and_decorators_under_the_entry_count(fingerprint, edit):
    assert fingerprint(SOURCE.replace(*edit)) != fingerprint(SOURCE)


@pytest.mark.parametrize(
    "edit",
    [("Documented", "Reworded"), ("# commented", ""), ("\n\n\n", "\n"), ("= 64", "= 32"), ("x * OTHER", "x + OTHER")],
)
def test_comments_layout_and_other_ops_do_not(fingerprint, edit):
    assert fingerprint(SOURCE.replace(*edit)) == fingerprint(SOURCE)


def test_values_closed_over_count_as_they_were_at_registration():
    def make(factor, calls):
        return lambda x: calls.append(x) or x * factor

    calls = []
    early = LiveFingerprint(make(1.0, calls))
    calls.append(0)
    assert early.value == LiveFingerprint(make(1.0, [])).value != LiveFingerprint(make(1.01, [])).value


def test_the_canonical_text_is_the_same_on_every_python():
    """Changing it would make every stored record stale."""
    assert digest([Canonical(ast.parse(SOURCE + "f'{BLOCK:>{OTHER_BLOCK}}'")).text]) == "aa961edc681502bf"
