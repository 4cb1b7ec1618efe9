"""strip on several models, and as a check."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

import onnxdrop
from tests.passes.graphs import op_types

DIGITS = Path(__file__).parents[2] / "models" / "digits.onnx"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    shutil.copy(DIGITS, "dead.onnx")
    onnxdrop.strip(DIGITS).save("clean.onnx")
    onnxdrop.enable(DIGITS).save("live.onnx")


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(("flags", "pattern"), [((), "{}.stripped.onnx"), (("-o", "out"), "out/{}.onnx")])
def test_each_model_gets_its_own_output(cli, flags, pattern):
    outcome = cli("strip", "dead.onnx", "clean.onnx", "dead.onnx", "--verify", *flags)
    assert (outcome.status, outcome.err, outcome.out.count("verified")) == (0, "", 2)
    assert "dead.onnx: removed 2 dropouts" in outcome.out
    for name in ("dead", "clean"):
        assert Path(pattern.format(name)).read_bytes() == Path("clean.onnx").read_bytes()


def test_a_bad_model_does_not_stop_the_others(cli):
    Path("bad.onnx").write_text("not a model")
    outcome = cli("strip", "bad.onnx", "gone/none.onnx", "dead.onnx", "--json")
    assert (outcome.status, outcome.err.count("error: ")) == (1, 2)
    assert ["error" in each for each in json.loads(outcome.out)] == [True, True, False]
    assert "Dropout" not in op_types(onnx.load("dead.stripped.onnx"))


@pytest.mark.parametrize(
    ("names", "status", "lines"),
    [
        ("clean.onnx", 0, ["clean.onnx: no dropout"]),
        ("dead.onnx clean.onnx", 1, ["dead.onnx: 2 dropouts (2 dead)", "clean.onnx: no dropout"]),
        ("live.onnx", 1, ["live.onnx: 2 dropouts (2 live)"]),
        ("none.onnx clean.onnx", 1, ["clean.onnx: no dropout"]),
    ],
)
def test_a_check_writes_nothing(cli, names, status, lines):
    before = files()
    outcome = cli("strip", "--check", *names.split())
    assert (outcome.status, outcome.out.splitlines(), files()) == (status, lines, before)
    assert cli("strip", "--check", "--json", *names.split()).status == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dead.onnx live.onnx -o new.onnx", "must be a folder"),
        ("dead.onnx other/dead.onnx -o out", "one by one"),
        ("live.onnx dead.onnx dead.stripped.onnx", "overwrite an input"),
        ("other/dead.onnx live.onnx -o .", "overwrite an input"),
        ("dead.onnx --check -o out", "-o has no effect"),
        ("dead.onnx --check --verify", "--verify has no effect"),
    ],
)
def test_a_clash_is_found_before_anything_is_written(cli, arguments, message):
    Path("other").mkdir()
    shutil.copy("dead.onnx", "other")
    shutil.copy("live.onnx", "dead.stripped.onnx")
    before = files()
    outcome = cli("strip", *arguments.split())
    assert outcome.status != 0
    assert message in outcome.err
    assert files() == before
