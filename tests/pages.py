"""Reads the examples, command lines and links out of a page of Markdown."""

import itertools
import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

_NOT_RUN = re.compile(r"<!--\s*not run\b:?(.*?)-->", re.DOTALL)
_LAUNCHERS = {
    ("popcorn",): "popcorn.bench",
    ("python", "dev.py", "popcorn"): "popcorn.bench",
    ("python", "-m", "popcorn"): "popcorn.bench",
    ("python", "-m", "popcorn.bench"): "popcorn.bench",
    ("python", "-m", "popcorn.bench.loop"): "popcorn.bench.loop",
}


class Block(NamedTuple):
    """`line` counts the lines of the page before its text."""

    language: str
    line: int
    text: str
    runs: bool


class Command(NamedTuple):
    """One that is `mentioned` in a sentence may leave out required arguments."""

    module: str
    arguments: list[str]
    mentioned: bool


class Page:
    def __init__(self, markdown):
        self._tokens = MarkdownIt().enable("table").parse(markdown)

    def blocks(self, *languages):
        found = []
        for before, token in itertools.pairwise([None, *self._tokens]):
            language = token.info.partition(" ")[0]
            if token.type == "fence" and language in languages:
                mark = before and before.type == "html_block" and _NOT_RUN.search(before.content)
                if mark and not mark[1].strip():
                    raise ValueError(f"line {token.map[0]}: say why the example is not run")
                found.append(Block(language, token.map[0] + 1, token.content, runs=not mark))
        return found

    def examples(self):
        return self.blocks("python", "py")

    def shell_blocks(self):
        return self.blocks("sh", "bash", "shell", "console")

    def files(self):
        """The blocks whose first line is a comment with a file's name."""
        blocks = self.blocks("python", "py", "toml")
        return {name[1]: block.text for block in blocks if (name := re.match(r"# (\S+\.\w+)\n", block.text))}

    def languages(self):
        return {token.info.partition(" ")[0] for token in self._tokens if token.type == "fence"}

    def spans(self):
        return [each.content for each in self._inline() if each.type == "code_inline"]

    def links(self):
        return [target for each in self._inline() if (target := each.attrs.get("href") or each.attrs.get("src"))]

    def anchors(self):
        """As GitHub names them."""
        titles = (token.content for before, token in itertools.pairwise(self._tokens) if before.type == "heading_open")
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def _inline(self):
        return (each for token in self._tokens for each in token.children or ())

    def script(self):
        text = ""
        for block in self.examples():
            text += "\n" * (block.line - text.count("\n")) + block.text
        return text

    def commands(self):
        scripts = [block.text.replace("\\\n", " ") for block in self.shell_blocks()]
        lines = [(line, False) for script in scripts for line in script.splitlines()]
        lines += [(span.removesuffix("..."), True) for span in self.spans()]
        return [
            Command(module, words[len(launcher) :], mentioned)
            for line, mentioned in lines
            if re.search(r"popcorn(\.bench\S*)? ", line)
            for words in _simple_commands(line)
            for launcher, module in _LAUNCHERS.items()
            if tuple(words[: len(launcher)]) == launcher
        ]


def _simple_commands(line):
    """Split at the shell's operators, and without a prompt or the variables that are set in front."""
    lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for operator, words in itertools.groupby(lexer, lambda word: bool(re.fullmatch(r"[();<>|&]+", word))):
        if not operator:
            yield list(itertools.dropwhile(lambda word: re.match(r"\w+=", word), words))
