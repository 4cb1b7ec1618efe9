"""No command writes over a file that it reads, and each finds a bad destination before its work."""

import os
import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tests.predict.models import DIGIT_LABELS, DIGIT_ROWS, DIGITS, linear


@pytest.fixture
def files(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(DIGITS), "m.onnx", save_as_external_data=True, location="weights.npz", size_threshold=0)
    np.savez("x.npz", x=np.loadtxt(DIGIT_ROWS, np.float32, delimiter=",")[:60])
    np.savetxt("y.csv", np.loadtxt(DIGIT_LABELS)[:60], "%d")
    (tmp_path / "n.json").write_text(str(list(range(10))))
    assert cli("calibrate", "m.onnx", "x.npz", "--labels", "y.csv", "-o", "c.json").status == 0
    os.link("x.npz", "link.npz")
    return tmp_path


COMMANDS = {
    "strip m.onnx --verify --input x.npz -o": "weights.npz x.npz",
    "enable m.onnx -o": "weights.npz",
    "mc-export m.onnx --calibration c.json -o": "m.onnx weights.npz c.json",
    "mc-infer m.onnx x=x.npz:x --calibration c.json --class-names n.json -o": "weights.npz link.npz c.json n.json",
    "calibrate m.onnx x=x.npz:x --labels y.csv -o": "m.onnx weights.npz x.npz y.csv",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_inputs_are_safe(files, cli, command):
    before = {path: path.read_bytes() for path in files.iterdir()}
    for name in COMMANDS[command].split():
        done = cli(*command.split(), name)
        assert done.status
        assert "would overwrite an input" in done.err
    assert "does not exist. Create it" in cli(*command.replace("x.npz", "none.npz").split(), "no/out.json").err
    assert {path: path.read_bytes() for path in files.iterdir()} == before


@pytest.mark.parametrize("command", ["strip", "enable"])
def test_a_model_can_be_rewritten_in_place(files, cli, command):
    before = (files / "m.onnx").read_bytes()
    assert cli(command, "m.onnx", "-o", "m.onnx").status == 0
    assert (files / "m.onnx").read_bytes() != before


@pytest.mark.parametrize("depth", [31, 32, 100])
def test_the_limit_of_nesting(tmp_path, cli, depth):
    value = helper.make_tensor_value_info
    model = onnx.load(linear(tmp_path, 3))
    model.graph.input.append(value("c", TensorProto.BOOL, []))
    graph, model.graph.node[-1].output[0] = model.graph, "z"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        for name in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.name = name
            graph.output.append(value(f"{name}{level}", TensorProto.FLOAT, ["n", 3]))
            if name == "else_branch" or level == depth - 1:
                graph.node.add(op_type="Identity", input=["z"], output=[f"{name}{level}"])
    (tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
    done = cli("strip", tmp_path / "deep.onnx")
    assert done.status == (depth > 31), done.err
    assert (f"{depth} deep, over the limit of 31" in done.err) == (depth > 31)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_threads_that_cannot_start_are_an_error():
    command = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", DIGITS, DIGIT_ROWS, "--threads", "1024"]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30)),
    )  # fmt: skip
    assert done.returncode == 1
    assert done.stderr.startswith("error: cannot start 1024 threads")
