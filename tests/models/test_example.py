import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from provided import pretrained_model

import popcorn

pytestmark = pytest.mark.filterwarnings("ignore::popcorn.UnvalidatedWarning")
# Not resolved: under Bazel it is a link out of the sandbox.
finetune = SimpleNamespace(**runpy.run_path(str(Path(__file__).absolute().parents[2] / "examples/finetune.py")))
TURNS = [("user", "Hello"), ("assistant", "Good day"), ("user", "Un café ?"), ("assistant", "Très\u2028bien")]
CHAT = json.dumps({"messages": [{"role": role, "content": text} for role, text in TURNS]}, ensure_ascii=False)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(pretrained_model())


def test_the_losses_are_those_of_the_unpatched_run(tmp_path):
    runs, common = [], ["--model", pretrained_model(), "--steps", "2", "--batch-size", "2"]
    for flags in ([], ["--unpatched"]):
        with popcorn.trace(quiet=True) as trace:
            runs.append(finetune.main([*common, "--out", str(tmp_path / "out"), *flags]))
        assert ("linear_cross_entropy" in trace.choices) == (not flags)
        assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in (tmp_path / "out").iterdir()}
        shutil.rmtree(tmp_path / "out")
    assert len(runs[0]) == 2 and runs[0] == pytest.approx(runs[1], rel=1e-3)


def test_only_a_chats_replies_are_labelled(tokenizer, tmp_path):
    (path := tmp_path / "chats.jsonl").write_bytes(f"\ufeff{CHAT}\r\n\r\n".encode())
    examples = finetune.load_examples(path, tokenizer, 512)
    replies = [tokenizer.decode([label for label in each["labels"] if label != -100]) for each in examples]
    assert replies == [f"{text}<|im_end|>\n" for _, text in TURNS[1::2]]
    assert "Un café ?" in tokenizer.decode(examples[1]["input_ids"])


def test_a_text_is_cut_into_pieces(tokenizer, tmp_path):
    (path := tmp_path / "book.txt").write_text(text := "one two three four five six seven eight")
    pieces = [each["labels"] for each in finetune.load_examples(path, tokenizer, 3)]
    assert list(map(len, pieces)) == [3, 3, 2] and "".join(map(tokenizer.decode, pieces)) == text


@pytest.mark.parametrize("line", ["{", "[]", '{"text": "a"}', '{"messages": []}', CHAT.replace("ass", "Ass", 1)])
def test_a_line_that_is_no_chat_is_named(line, tokenizer, tmp_path):
    (path := tmp_path / "chats.jsonl").write_text(f"{CHAT}\n{line}\n", encoding="utf-8")
    with pytest.raises(ValueError, match="line 2 is not a chat"):
        finetune.load_examples(path, tokenizer, 512)
