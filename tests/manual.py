"""Runs a page's examples from top to bottom, as a reader would.

Python blocks share their variables. In a `console` block, each `$ onnxdrop` line must print what follows it, and
`$ cat FILE` shows a file that the reader has. Of an `sh` block, the commands on the example models must succeed.
"""

import re
import shlex
import shutil
import string
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# An example names a published model by its repository, or by one of these folders.
FOLDERS = ("distilbert", "resnet50", "ner", "squad", "detr")
NEEDS_EXTRAS = re.compile(
    rf"^import (torch|ray|pandas as pd)$|--tokenizer|tokenizer=|--preprocessor|Xenova/|yolox|"
    rf'(onnxdrop \S+ |\(")({"|".join(FOLDERS)})\b',
    re.MULTILINE,
)
_NUMBER = re.compile(r"-?\d+\.\d+")


def examples(page):
    """(language, text) for each block that can be run."""
    found = []
    for language, text in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "sh":
            found += [("sh", line) for line in re.findall(r"^onnxdrop \S+ (?:models/|yolox).*", text, re.MULTILINE)]
        elif language in ("console", "python"):
            found.append((language, text))
    return found


def title(page):
    return str(page.relative_to(ROOT))


def run(blocks, cli):
    """In the current folder."""
    shutil.copytree(ROOT / "models", "models")
    names = {}
    for language, text in blocks:
        if language == "python":
            exec(text, names)
        elif language == "sh":
            outcome = cli(*shlex.split(text, comments=True)[1:])
            assert outcome.status == 0, outcome.err
        else:
            _replay(text, cli)


def _replay(text, cli):
    variables = {}
    for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
        line, _, shown = entry.partition("\n")
        program, *arguments = shlex.split(string.Template(line).substitute(variables))
        if "=" in program:
            variables.update([program.split("=")])
        elif program == "cat":
            Path(*arguments).write_text(shown, encoding="utf-8")
        else:
            assert program == "onnxdrop"
            outcome = cli(*arguments)
            assert outcome.status == 0, outcome.err
            _assert_shows(outcome.err + outcome.out, shown)


def _assert_shows(printed, shown):
    """Another processor may round a figure's last digit the other way."""
    assert _NUMBER.sub("#", printed).split() == _NUMBER.sub("#", shown).split(), printed
    for actual, expected in zip(_NUMBER.findall(printed), _NUMBER.findall(shown), strict=True):
        digit = 10.0 ** -len(expected.partition(".")[2])
        slack = max(1.01 * digit, min(2 * digit, 2e-3))
        assert actual == expected or float(actual) == pytest.approx(float(expected), abs=slack), printed
