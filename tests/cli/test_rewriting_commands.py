"""strip, enable and inspect."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.passes.graphs import CONSTANTS, op_types, parse

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture
def digits(tmp_path):
    return Path(shutil.copy(MODELS / "digits.onnx", tmp_path))


@pytest.fixture
def mixed(tmp_path):
    body = '{ a = Dropout(x) b = Neg(a) ["live\x1b"] c = Dropout(b, r, yes) [switched] y = Dropout(c, r, s) }'
    onnx.save(parse(f"(float[4] x, bool s) => (float[4] y) {CONSTANTS} {body}"), tmp_path / "mixed.onnx")
    return tmp_path / "mixed.onnx"


def test_strip_writes_beside_the_model_and_verifies_on_given_rows(cli, digits):
    outcome = cli("strip", digits, "--verify", "--input", MODELS / "digits.csv")
    assert (outcome.status, outcome.err) == (0, "")
    assert "removed 2 dropouts" in outcome.out
    assert "verified: 1 output identical" in outcome.out
    assert "Dropout" not in op_types(onnx.load(digits.with_name("digits.stripped.onnx")))


def test_strip_explains_what_it_keeps(cli, mixed):
    text = cli("strip", mixed).out
    assert "training_mode comes from the graph input 's'" in text
    assert "live\\x1b" in text
    report = json.loads(cli("strip", mixed, "--json").out)
    assert report.keys() == {"model", "output", "removed", "kept", "frozen", "notices", "verified"}
    assert report["kept"][1] == {
        "name": "switched",
        "place": "",
        "form": "standard",
        "kind": "dropout",
        "ratio": 0.5,
        "state": "switchable",
        "reason": "training_mode comes from the graph input 's'",
    }
    forced = json.loads(cli("strip", mixed, "--force", "--verify", "--json").out)
    assert (len(forced["removed"]), forced["kept"], forced["verified"]["runs"]) == (3, [], 2)


def test_verify_says_when_it_cannot_run_and_writes_nothing(cli, tmp_path):
    model = parse("(float[4] x) => (float[4] y) { d = Dropout(x) y = com.example.Odd(d) }", check=False)
    model.opset_import.add(domain="com.example", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    outcome = cli("strip", tmp_path / "m.onnx", "--verify")
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error: cannot verify")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_enable_reports_its_sites_and_strip_undoes_it(cli, digits, tmp_path):
    live = tmp_path / "live.onnx"
    report = json.loads(cli("enable", digits, "-o", live, "--mode", "train", "--inputs", "keys, active", "--json").out)
    assert report["sites"][1] == {"name": "dropped2", "kind": "dropout", "rate": 0.25, "site": 1, "place": ""}
    assert report["inputs"] == ["onnxdrop.keys", "onnxdrop.active"]
    assert "with 1 site" in cli("enable", digits, "-o", tmp_path / "head.onnx", "--sites", "head", "--rate", "0.3").out
    assert (
        cli("strip", live, "--force", "--verify", "-o", live).status == cli("strip", digits, "-o", digits).status == 0
    )
    assert live.read_bytes() == digits.read_bytes()


def test_inspect_lists_dropouts_and_sites(cli, digits, mixed):
    outcome = cli("inspect", mixed)
    assert "warning: onnxruntime silently deletes 1 dropout" in outcome.err
    assert [line.split()[5] for line in outcome.out.splitlines()[2:5]] == ["dead", "live", "switchable"]
    dropouts = json.loads(cli("inspect", mixed, "--json").out)["dropouts"]
    assert [each["deleted_by_onnxruntime"] for each in dropouts] == [False, True, False]
    report = json.loads(cli("inspect", digits, "--json").out)
    assert report.keys() == {"model", "dropouts", "training_batch_norms", "family", "sites", "shares", "notices"}
    assert {"kind": "head", "block": None, "tensor": "dropped2"} in report["sites"]
    assert 0 < next(each["work"] for each in report["shares"] if each["spec"] == "head") < 0.2


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("strip none.onnx", 1, "does not exist"),
        ("inspect rows.npy", 1, "NumPy array"),
        ("strip digits.onnx -o none/out.onnx", 1, "does not exist"),
        ("strip digits.onnx -o .", 1, "overwrite an input"),
        ("strip digits.onnx --input rows.npy", 2, "--verify"),
        ("strip digits.onnx --verify --input rows.npy", 1, "64"),
        ("enable digits.onnx -o out.onnx --rate 1", 2, "rate"),
        ("enable digits.onnx -o out.onnx --mode eval", 2, "mc, train"),
        ("enable digits.onnx -o out.onnx --sites attention", 1, "attention"),
    ],
)
def test_one_error_and_no_file(cli, digits, monkeypatch, arguments, status, message):
    monkeypatch.chdir(digits.parent)
    np.save("rows.npy", np.ones((2, 3)))
    outcome = cli(*arguments.split())
    assert (outcome.status, outcome.out, outcome.err.count("error: ")) == (status, "", 1)
    assert message in outcome.err
    assert sorted(path.name for path in digits.parent.iterdir()) == ["digits.onnx", "rows.npy"]


@pytest.mark.parametrize(("command", "unwanted"), [("--help", "onnx"), ("strip", "onnxruntime")])
def test_no_runtime_is_imported(digits, command, unwanted):
    arguments = [sys.executable, "-X", "importtime", "-m", "onnxdrop.cli", command, digits]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    modules = {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}
    assert "typer" in modules
    assert not modules & {unwanted, "onnxruntime"}
