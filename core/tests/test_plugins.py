import sys
import warnings

import plugging
import pytest
import torch
from toy import inputs, new_op, scale, store_times

import popcorn
from popcorn.implementations import backends

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
x, weight = inputs()
MANIFEST = """
from popcorn import Adapter, Limit, Manifest

MANIFEST = Manifest(
    name="acme",
    distributions=("acme_kernels",),
    versions=">=1",
    devices=("cpu",),
    install="pip install acme-kernels",
    adapters=(Adapter("scale", "ops.scaling:scale", (Limit("needs width", lambda case: case.dims["hidden"] > 8),)),),
)
"""
FILES = {
    "acme_library.py": "calls = []\n",
    "vendor/__init__.py": "",
    "vendor/acme/__init__.py": MANIFEST,
    "vendor/acme/constants.py": "ONE = 1.0\nUNUSED = 5\n",
    "vendor/acme/starred.py": "NOTHING = 0.0\n",
    "vendor/acme/optional.py": "def same(y):\n    return +y\n",
    "vendor/acme/ops/__init__.py": "",
    "vendor/acme/ops/shift.py": "def shifted(y, bias):\n    return y if bias is None else y + bias\n",
    "vendor/acme/ops/scaling.py": """
import acme_library
from vendor.acme.ops.shift import shifted
from .. import constants
from ..starred import *
try:
    from ..optional import same
except ImportError:
    pass

def scale(x, weight, bias, gain):
    acme_library.calls.append(x.shape)  # a comment
    return same(shifted(x * weight * gain * constants.ONE + NOTHING, bias))
""",
}


@pytest.fixture
def site(tmp_path):
    with plugging.on_path(tmp_path / "site") as folder:
        yield folder


def plug_in(site, old="", new="", entry_points=None, more=None):
    """The op, as a new process sees it once the plug-in is installed with `old` replaced by `new`."""
    assert any(old in text for text in FILES.values())
    files = {name: text.replace(old, new) for name, text in FILES.items()} | (more or {})
    plugging.install(site, "acme_kernels", entry_points or {"acme": "vendor.acme"}, files)
    return new_op()


def test_it_is_chosen_on_its_evidence_and_only_then_imports_its_library(site):
    op = plug_in(site)
    assert "acme" in op.available_backends() and op.explain(x, weight).backend == "torch"
    store_times(op, torch=100, acme=10)
    assert op.explain(x, weight).backend == "acme" and "acme_library" not in sys.modules
    torch.testing.assert_close(op(x, weight), scale(x, weight))
    assert sys.modules["acme_library"].calls == [x.shape]
    assert "needs width" in str(op.explain(*inputs(hidden=8)))
    assert {(r.status, r.library) for r in op.validate(x, weight, backend="acme")} == {("pass", "1.0")}
    with pytest.raises(popcorn.DeclarationError, match="choose another name"):
        op.register("acme")(scale)


@pytest.mark.torch_from("2.11")
def test_compiled_code_calls_it_forward_and_backward(site):
    op, leaves = plug_in(site), inputs(requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: op(x, w, backend="acme"), fullgraph=True, dynamic=True, backend="aot_eager")
    ours, theirs = (torch.autograd.grad(function(*leaves).square().sum(), leaves) for function in (compiled, scale))
    torch.testing.assert_close(ours, theirs)
    assert sys.modules["acme_library"].calls == [x.shape] * 2


@pytest.mark.parametrize(
    ("old", "new", "stale"),
    [
        ("x * weight * gain", "x * gain * weight", True),
        ("y + bias", "bias + y", True),
        ("ONE = 1.0", "ONE = 1.5", True),
        ("NOTHING = 0.0", "NOTHING = 0.5", True),
        ("return +y", "return -y", True),
        ("# a comment", "# another", False),
        ("UNUSED = 5", "UNUSED = 6", False),
        ("calls = []", "calls = list()", False),
    ],
)
def test_its_evidence_follows_the_source_that_its_adapter_reaches(old, new, stale, site):
    store_times(plug_in(site), torch=100, acme=10)
    assert plug_in(site, old, new).explain(x, weight).backend == ("torch" if stale else "acme")


def test_an_import_of_a_module_with_no_source_ends_the_search(site):
    more = {"vendor/acme/ops/__init__.py": "from .extension import extension\n"}
    op = plug_in(site, "from vendor.acme.ops.shift import shifted", "from . import extension as shifted", more=more)
    assert op.definition.named("acme").fingerprint


@pytest.mark.parametrize(
    ("old", "new", "entry_points", "cause"),
    [
        ("MANIFEST =", "import not_there\nMANIFEST =", None, "ModuleNotFoundError: No module named 'not_there'"),
        ("MANIFEST =", "raise SystemExit('no GPU')\nMANIFEST =", None, "SystemExit: no GPU"),
        ("MANIFEST =", "OTHER =", None, "no MANIFEST"),
        ('name="acme"', 'name="other"', None, "named 'other', unlike its entry point"),
        ('("acme_kernels",)', '"acme_kernels"', None, "`distributions` must be a tuple of str"),
        ('">=1"', '"1.0"', None, "Invalid specifier: '1.0'"),
        ("scaling:scale", "scaling.scale", None, "must be like 'module:function'"),
        ("> 8),)", "> 8))", None, "`limits` must be a tuple of Limit"),
        ('dims["hidden"]', 'dims["width"]', None, "its limit 'needs width' raises KeyError"),
        ("install=", "needs={'cpu': lambda: 1 / 0}, install=", None, "its check for cpu raises ZeroDivisionError"),
        ("", "", {"acme": "vendor.acme:MANIFEST"}, "must name a package"),
        ("", "", {"acme": "acme_library"}, "not a single module"),
        ('name="acme"', 'name="torch"', {"torch": "vendor.acme"}, "already a backend named 'torch'"),
        ("", "", {"acme": "vendor.acme\nnot a pair"}, "bad entry_points.txt"),
    ],
)
def test_a_broken_one_gives_one_warning_and_leaves_the_others_working(old, new, entry_points, cause, site):
    sound = {
        "sound/__init__.py": MANIFEST.replace('"acme"', '"sound"'),
        "sound/ops/scaling.py": "from toy import scale",
    }
    plugging.install(site, "sound", {"sound": "sound"}, sound)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always", RuntimeWarning)
        op = plug_in(site, old, new, entry_points)
        store_times(op, torch=100, sound=10)
        for rows in (8, 9):
            assert op.explain(*inputs(rows)).backend == "sound"
        torch.testing.assert_close(op(x, weight), scale(x, weight))
    (warning,) = (str(each.message) for each in given if each.category is RuntimeWarning)
    assert cause in warning and "plug-in" in warning


def test_an_adapter_that_does_not_parse_loses_its_evidence_and_says_why_when_forced(site):
    store_times(plug_in(site), torch=100, acme=10)
    op = plug_in(site, "def scale(", "def scale((")
    assert op.explain(x, weight).backend == "torch"
    with pytest.raises(popcorn.BackendUnavailableError, match=r"acme fails to import \(SyntaxError"):
        op(x, weight, backend="acme")


def test_a_taken_name_stays_with_its_owner_and_the_claimant_is_not_imported(site, monkeypatch):
    ours = popcorn.Manifest("ours", ("torch",), "", ("cpu",), "")
    monkeypatch.setattr(backends, "own_manifests", lambda: {"ours": ours})
    plugging.install(site, "claimant", {"ours": "zealot", "acme": "zealot"}, {"zealot/__init__.py": ""})
    with pytest.warns(RuntimeWarning) as given:
        assert "acme" in plug_in(site).available_backends()
    assert ["in zealot is ignored: there is already" in str(each.message) for each in given] == [True, True]
    assert backends.manifests()["ours"] is ours and "zealot" not in sys.modules


def test_a_hidden_copy_and_another_packages_bad_metadata_are_passed_over(site, tmp_path):
    plugging.install(
        tmp_path / "older", "Acme.Kernels", {"acme": "gone"}, {"bad-1.dist-info/entry_points.txt": "[a]\nb"}
    )
    # `site` puts the path back.
    sys.path += [str(tmp_path / "older"), str(tmp_path / "missing.zip")]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "acme" in plug_in(site).available_backends()
