"""Edits to a copy of Popcorn's own kernels and backends make stale what they reach, and nothing else."""

import ast
import json
import os
import re
import subprocess
import sys

import mutating
import pytest
from mutating import replace_in

import popcorn
from popcorn.evidence.fingerprints import memo, static

OURS = "backends/popcorn"


def reword_messages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call):
            node.exc.args = [ast.Constant("reworded")]


def rename_locals(tree):
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    shared = {name for node in ast.walk(tree) if isinstance(node, ast.Nonlocal | ast.Global) for name in node.names}
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        names = [node for node in nodes if isinstance(node, ast.Name)]
        bound = {node.id for node in names if isinstance(node.ctx, ast.Store)} - parameters - shared
        bound -= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        for node in names:
            node.id += "_" * (node.id in bound)


def drop_annotations(tree):
    """Where they do not run: not in kernels or references."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and not re.search(
            "jit|[Kk]ernel", str(list(map(ast.unparse, node.decorator_list)))
        ):
            node.returns = None
            for parameter in node.args.args:
                parameter.annotation = None


def sort_imports_backwards(tree):
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    tree.body = [*reversed(imports), *(node for node in tree.body if node not in imports)]


def harmless(folder):
    mutating.rewrite(folder, reword_messages, rename_locals, drop_annotations, sort_imports_backwards)
    (folder / "kernels/_adapting.py").rename(folder / "kernels/norm/_moved.py")
    (folder / "kernels/norm/dyt.py").rename(folder / "kernels/activation/dyt.py")
    texts = {path: path.read_text() for path in folder.rglob("*.py")}
    private = {
        name for text in texts.values() for name in re.findall(r"^(?:def |class |)(_[A-Za-z]\w*)[ (]", text, re.M)
    }
    private -= {path.stem for path in texts} | set(re.findall(r"self\.(\w+)", "".join(texts.values())))
    for path, text in texts.items():
        text = text.replace("kernels._adapting", "kernels.norm._moved").replace(
            "import triton.language as tl", "import triton.language as lang"
        )
        text = re.sub(r"\btl\.", "lang.", text)
        # Not inside the launcher's template, which is a string.
        if path.name != "launch.py":
            text = re.sub(r"\b_[A-Za-z]\w*", lambda name: name[0] + "2" * (name[0] in private), text)
        path.write_text(text)


def ours(*ops):
    return {f"{op} popcorn" for op in ops}


HARMFUL = {
    "a gradient zeroed in one split": (
        (f"{OURS}/splits.py", "step, (step.outputs[0],))", "step, (step.outputs[0] * 0,))"),
        ours("softmax"),
    ),
    "one entry of the splits": ((f"{OURS}/splits.py", "_gate(gelu=True)", "_gate(gelu=False)"), ours("geglu")),
    "a kernel's annotation": (
        (f"{OURS}/glu.py", "    width: int,", "    width: tl.int64,"),
        ours("swiglu", "geglu", "swiglu_mlp", "momoe", "lora_mlp"),
    ),
    "a reference's shape": (
        ("kernels/activation/sqrelu.py", "Float[", "__import__('jaxtyping').Float32["),
        {"sqrelu torch"},
    ),
}


@pytest.fixture(scope="module")
def stale(tmp_path_factory):
    """For each edit, the pairs whose fingerprints differ from an untouched copy's."""
    names = ["untouched", "harmless", "inductor", *HARMFUL]
    copies = {name: mutating.copy_tree(tmp_path_factory.mktemp("copy")) for name in names}
    harmless(copies["harmless"])
    replace_in(
        copies["inductor"] / "backends/inductor/compiled.py", "tensor = tensor.detach()\n", "tensor = tensor.neg()\n"
    )
    for name, ((path, old, new), _) in HARMFUL.items():
        replace_in(copies[name] / path, old, new)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, mutating.__file__, *copies.values()], env=env)
    before, *edited = json.loads(output)
    changed = [{pair for pair in before if after[pair] != before[pair]} for after in edited]
    return dict(zip(names, [set(before), *changed], strict=True))


def test_harmless_edits_to_every_file_stale_nothing(stale):
    assert len(stale["untouched"]) > 300 and stale["harmless"] == set()


@pytest.mark.parametrize("edit", HARMFUL)
def test_a_harmful_edit_stales_what_it_reaches(stale, edit):
    assert stale[edit] == HARMFUL[edit][1]


def test_the_compiled_reference_is_stale_for_every_op_at_once(stale):
    assert stale["inductor"] == {pair for pair in stale["untouched"] if pair.endswith(" inductor")} != set()


def test_a_kept_fingerprint_serves_until_its_sources_change(tmp_path, monkeypatch):
    def in_a_new_process():
        static.folders_of.cache_clear()
        static.source_of.cache_clear()
        return memo.built_in_fingerprint("popcorn.backends.popcorn.softmax.softmax", None, "softmax")

    walks, walk = [], static.adapter_fingerprint
    with monkeypatch.context() as patch:
        patch.setattr(popcorn, "__path__", [str(mutating.copy_tree(tmp_path / "copy"))])
        patch.setattr(static, "adapter_fingerprint", lambda *given: walks.append(given) or walk(*given))
        patch.setattr(memo, "FOLDER", tmp_path / "kept")
        patch.setattr(sys, "dont_write_bytecode", False)
        values = [in_a_new_process(), in_a_new_process()]
        next(memo.FOLDER.glob("*.fingerprint")).write_text("[")
        values.append(in_a_new_process())
        replace_in(tmp_path / "copy" / OURS / "rows.py", "return tensor, width", "return tensor, 0")
        edited = in_a_new_process()
    assert values == [in_a_new_process()] * 3 and edited != values[0] and len(walks) == 3
