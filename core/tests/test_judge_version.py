"""Records name the judge by `JUDGE_VERSION` alone, so a change to its budgets or hazards must not go unnoticed."""

import ast
import functools
import re
from pathlib import Path

import pytest

import popcorn
from popcorn.evidence.fingerprints.static import Module, Walk
from popcorn.evidence.record import JUDGE_VERSION

# If a change can turn an old pass into a failure, or loosens the judge, raise JUDGE_VERSION and add a line.
# Replace a digest only for a change that leaves every verdict as it was.
DIGESTS = {1: "bac9d9632d190e00a880"}
CORE = Path(popcorn.__file__).parent


class WithoutProse(ast.NodeTransformer):
    """The judge's reasons and its hazards' names are ordinary strings, which a fingerprint would count."""

    def visit_Constant(self, node):
        return ast.Constant("") if isinstance(node.value, str) and " " in node.value else node

    def visit_JoinedStr(self, node):
        return (
            ast.Constant("")
            if any(" " in str(getattr(part, "value", "")) for part in node.values if isinstance(part, ast.Constant))
            else node
        )


class JudgesCode(Walk):
    """Follows `measure` and `declare`, with `old` replaced by `new` in one file."""

    def __init__(self, file="", old="", new=""):
        super().__init__()
        paths = [*CORE.glob("measure/*.py"), *CORE.glob("declare/*.py")]
        self.texts = {f"{path.parent.name}/{path.name}": path.read_text() for path in paths}
        if file:
            assert old in self.texts[file], f"{file} no longer has {old!r}"
            self.texts[file] = self.texts[file].replace(old, new)
        self.find = functools.cache(self.read)

    def read(self, name):
        text = self.texts.get("/".join(name[1:]) + ".py") if name[0] == "popcorn" else None
        return text and Module(WithoutProse().visit(ast.parse(text)), name[:-1])

    def digest(self):
        self.add("popcorn.measure.judge.judge")
        # The judge reaches these through an op's declaration, and never by name.
        for name in sorted(re.findall(r"^class (\w+)", self.texts["declare/domains.py"], re.MULTILINE)):
            self.add(f"popcorn.declare.domains.{name}")
        measuring = "".join(text for file, text in self.texts.items() if file.startswith("measure/"))
        module = self.find(("popcorn", "declare", "spec"))
        members = module.definitions["OpSpec"].body
        members[:] = [
            node for node in members if isinstance(node, ast.FunctionDef) and f"spec.{node.name}(" in measuring
        ]
        self.add("popcorn.declare.spec.OpSpec")
        return self.result().value


def test_the_judge_is_the_one_that_its_version_names():
    digest = JudgesCode().digest()
    assert digest == DIGESTS.get(JUDGE_VERSION), (
        f"the judge's digest is now {digest!r}: see DIGESTS in {Path(__file__).name}"
    )


@pytest.mark.parametrize(
    "edit",
    [
        ("measure/deviation.py", "torch.finfo(dtype).eps / 2", "torch.finfo(dtype).eps * 500"),
        ("measure/deviation.py", "OWN_ERROR_MULTIPLE = 3.0", "OWN_ERROR_MULTIPLE = 3000.0"),
        ("measure/hazards.py", "yield from _hard_values(spec, base)", "pass"),
        ("measure/judge.py", "self._repeat(base, probe)", "pass"),
        ("declare/domains.py", '"logits near -1e4": tensor - 1e4,', ""),
    ],
)
def test_a_looser_budget_or_a_dropped_hazard_changes_the_digest(edit):
    assert JudgesCode(*edit).digest() != JudgesCode().digest()


@pytest.mark.parametrize(
    "edit",
    [
        ("measure/judge.py", "it overwrites an earlier gradient", "an earlier gradient is lost"),
        ("measure/judge.py", "a second backward", "the backward, run twice"),
        ("declare/domains.py", "equal logits", "logits that are all alike"),
        ("declare/plan.py", "CHECK_SHAPES", "OTHER_SHAPES"),
    ],
)
def test_wording_and_the_plan_do_not(edit):
    assert JudgesCode(*edit).digest() == JudgesCode().digest()
