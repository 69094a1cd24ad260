"""The manual's code blocks run on a CPU, its command lines parse, and its links and names lead somewhere."""

import inspect
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import plugging
import pytest
import torch
from pages import Command, Page
from provided import pretrained_model

import popcorn
from popcorn import KERNELS
from popcorn.backends.inductor import _lacks_compiler
from popcorn.bench import cli
from popcorn.bench.loop import commands as loop
from popcorn.evidence.record import FAILURES
from popcorn.evidence.store import local_store, shipped_store
from popcorn.workload.items import read_workload

# Not resolved: under Bazel it is a link out of the sandbox.
ROOT = Path(__file__).absolute().parent.parent
PAGES = {
    str(path.relative_to(ROOT)): Page(path.read_text(encoding="utf-8"))
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The exit code of a candidate that is right. Whether it wins depends on the machine.
NOT_FASTER = 5
pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")


class Parsed(Exception):
    pass


@pytest.fixture(autouse=True)
def empty_folder_and_no_cpp(tmp_path, monkeypatch):
    """Building C++ would take minutes, and test_compile.py covers it. Compiled examples still trace both graphs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    _lacks_compiler.cache_clear()
    torch.manual_seed(0)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        yield
    _lacks_compiler.cache_clear()


@pytest.fixture
def complaint(monkeypatch, capsys):
    """What the parser says against a command, or None. Nothing is run."""

    def stop(modules):
        raise Parsed

    def complaint(command):
        with pytest.raises((Parsed, SystemExit)) as ended:
            {"popcorn.bench": cli, "popcorn.bench.loop": loop}[command.module].main(command.arguments)
        error = capsys.readouterr().err.partition("error: ")[2].strip()
        incomplete = command.mentioned and re.search("are required|expected one argument", error)
        return error if getattr(ended.value, "code", 0) and not incomplete else None

    monkeypatch.setattr(cli, "import_modules", stop)
    return complaint


def lend_the_model():
    """transformers takes a folder of that name before the Hub."""
    if (folder := Path(pretrained_model())).is_dir():
        Path(MODEL).parent.mkdir()
        Path(MODEL).symlink_to(folder)


def run_examples(name, page):
    if MODEL in page.script():
        lend_the_model()
    # In a file, because an implementation's fingerprint comes from its source.
    script = Path(f"{Path(name).stem}_page.py").absolute()
    script.write_text(page.script(), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if page.examples()])
def test_the_examples_run(name, monkeypatch):
    # An op that the page is the first to load is not one that conftest.py restores.
    for op in (KERNELS[op] for op in KERNELS if f"@{op}.register" in PAGES[name].script()):
        monkeypatch.setattr(op.definition, "implementations", op.definition.implementations)
    run_examples(name, PAGES[name])


def shell_blocks():
    """The guide's plug-in must first be installed, so it has a test of its own."""
    for name, page in PAGES.items():
        for block in page.shell_blocks():
            if block.runs and "--backend acme" not in block.text:
                marks = [pytest.mark.slow] if re.search(r" fill | loop |finetune", block.text) else []
                yield pytest.param(page, block, id=f"{name}:{block.line}", marks=marks)


@pytest.mark.parametrize(("page", "block"), list(shell_blocks()))
def test_the_shell_blocks_run(page, block, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    for name, text in page.files().items():
        Path(name).write_text(text, encoding="utf-8")
    if "examples/" in block.text:
        Path("examples").symlink_to(ROOT / "examples")
        lend_the_model()
    for line in block.text.splitlines():
        commands = Page(f"```sh\n{line}\n```").commands()
        # Here, since a new process would import torch again.
        code = cli.main(commands[0].arguments) if commands else subprocess.call(line, shell=True)
        assert len(commands) <= 1 and code in ((0, NOT_FASTER) if " loop try " in line else (0,)), line


def test_every_block_is_of_a_kind_that_is_run_but_for_setting_up_a_checkout():
    assert set().union(*(page.languages() for page in PAGES.values())) <= {"python", "sh", "json", "toml", "text"}
    left = [block.text for page in PAGES.values() for block in page.shell_blocks() if not block.runs]
    assert all(line.startswith(("pip install ", "python dev.py ")) for text in left for line in text.splitlines())


def test_the_json_blocks_are_workloads():
    blocks = [block for page in PAGES.values() for block in page.blocks("json")]
    Path("cases.jsonl").write_text(text := "".join(block.text for block in blocks), encoding="utf-8")
    assert len(read_workload("cases.jsonl")) == text.count("\n") > 0


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    for link in (link for link in PAGES[name].links() if "://" not in link):
        file, _, anchor = link.partition("#")
        target = os.path.normpath(Path(name).parent / file) if file else name
        assert (ROOT / target).exists() and (not anchor or anchor in PAGES[target].anchors()), link
    assert name == "README.md" or name in PAGES["README.md"].links()


def test_the_flow_of_a_call_names_files_and_functions_that_exist():
    spans = PAGES["docs/call-flow.md"].spans()
    places = [[Path(root, span.split("popcorn/")[-1]) for root in popcorn.__path__] for span in spans if ".py" in span]
    found = [next((path for path in paths if path.is_file()), paths[0]) for paths in places]
    source = "".join(path.read_text(encoding="utf-8") for path in found)
    methods = [span.split(".") for span in spans if re.fullmatch(r"[A-Z]\w+\.\w+", span)]
    assert methods and all(f"class {kind}" in source and f"def {method}(" in source for kind, method in methods)


def test_every_switch_of_the_patch_is_described():
    named = {span.partition("=")[0] for span in PAGES["docs/models.md"].spans()}
    assert inspect.signature(popcorn.patch).parameters.keys() - named == {"model"}


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if page.commands()])
def test_the_command_lines_parse(name, complaint):
    assert [(command.arguments, error) for command in PAGES[name].commands() if (error := complaint(command))] == []


def test_the_plug_in_of_the_guide_works_in_every_command_shown(tmp_path, monkeypatch, capsys):
    guide = PAGES["CONTRIBUTING.md"]
    files = guide.files()
    project = tomllib.loads(files["pyproject.toml"])["project"]
    (shown,) = (block.text for block in guide.blocks("sh") if "--backend acme" in block.text)
    said = {}
    with plugging.on_path(tmp_path / "site") as site:
        plugging.install(site, project["name"].replace("-", "_"), project["entry-points"]["popcorn.backends"], files)
        definition = KERNELS["softmax"].definition
        monkeypatch.setattr(definition, "implementations", type(definition)(definition.spec).implementations)
        for _, arguments, _ in Page(f"```sh\n{shown}```").commands():
            assert cli.main([*arguments, "--device", "cpu", *["--workers", "1"] * (arguments[0] == "fill")]) == 0
            said[arguments[0]] = capsys.readouterr().out
    assert re.search(r"acme +1\.0 +ready", said["info"])
    records = [record for record in local_store().records("softmax") if record.impl == "acme"]
    assert {record.status for record in records} == {"pass"} and any(record.timing for record in records)
    assert re.search(r"acme .*\n +passed at .*\(local\)", said["explain"])


SAMPLE = """
```python
first = 1
```
<!-- not run: needs a GPU -->
```sh
nvidia-smi
```
- In a list:

  ```python
  1 / (first - 1)
  ```
"""


def test_blocks_share_a_namespace_and_an_error_has_the_pages_line():
    with pytest.raises(ZeroDivisionError) as raised:
        run_examples("sample.md", Page(SAMPLE))
    assert raised.traceback[-1].lineno == SAMPLE.splitlines().index("  1 / (first - 1)")
    assert [block.runs for block in Page(SAMPLE).shell_blocks()] == [False]
    with pytest.raises(ValueError, match="say why"):
        Page(SAMPLE.replace("needs a GPU", "")).shell_blocks()


def test_commands_are_found_and_a_wrong_one_is_caught(complaint):
    shell = "A=1 popcorn list \\\n  'a b' > out && python -m popcorn.bench.loop status # it's fine\nls popcorn here"
    assert Page(f"See `popcorn explain` and `popcorn.tune`.\n```sh\n{shell}\n```").commands() == [
        Command("popcorn.bench", ["list", "a b"], False),
        Command("popcorn.bench.loop", ["status"], False),
        Command("popcorn.bench", ["explain"], True),
    ]
    wrong = Page("`popcorn fil` `popcorn fill --fast`\n```sh\npopcorn explain\npopcorn fill --limit 0\n```").commands()
    assert [bool(complaint(command)) for command in wrong] == [True] * 4
    assert {"README.md", "docs/ops.md"} <= {name for name, page in PAGES.items() if page.script()}


def test_known_issues_names_every_recorded_failure_under_its_library_and_version():
    page = (ROOT / "docs" / "known-issues.md").read_text(encoding="utf-8")
    sections = {re.match(r"\w+", part)[0]: part for part in page.split("\n## ")[1:]}
    failures = [(op, entry) for op in KERNELS for entry in shipped_store().entries(op) if entry.status in FAILURES]
    for op, entry in failures:
        section = sections[entry.impl.partition(":")[0]]
        # Plain torch has no library.
        assert entry.library.partition("+")[0] in (section.partition("\n")[0].split()[-1], "")
        assert re.search(rf"^\|.*`{op}`.* \| ", section, re.MULTILINE), (op, entry.impl)
