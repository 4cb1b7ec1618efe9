"""What `onnxdrop.InferenceSession` does otherwise than onnxruntime's."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from tests.passes.graphs import parse

BODIES = {
    "constant": "a = Relu(x) d = Dropout(a, p, on) y = Neg(d)",
    "seeded": "a = Relu(x) d = Dropout<seed = 3>(a, p, on) y = Neg(d)",
    "fed": "a = Relu(x) d = Dropout(a, p, training) y = Neg(d)",
    "in a branch": """y = If(training) <
        then_branch = one () => (float[n, 64] t) { a = Relu(x) d = Dropout(a, p, on) t = Neg(d) },
        else_branch = two () => (float[n, 64] e) { e = Neg(x) }>""",
}


def model(body):
    return parse(
        f"(float[n, 64] x, bool training) => (float[n, 64] y) <float p = {{0.5}}, bool on = {{1}}> {{ {body} }}"
    )


def distinct(session, training=True):
    feeds = {"x": np.ones((1, 64), np.float32), "training": np.array(training)}
    return len({session.run(None, feeds)[0].tobytes() for _ in range(10)})


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("as_file", [False, True])
def test_a_live_dropout_stays_live(body, as_file, tmp_path):
    onnx.save(model(BODIES[body]), path := tmp_path / "m.onnx")
    options = onnxruntime.SessionOptions()
    for more in ({}, {"disabled_optimizers": ["ConstantFolding"]}):
        session = onnxdrop.InferenceSession(path if as_file else path.read_bytes(), options, **more)
        assert distinct(session) == 10
    session.set_providers(["CPUExecutionProvider"])
    assert distinct(session) == 10
    assert distinct(session, False) == (1 if "training" in BODIES[body] else 10)


def test_a_dead_dropout_is_still_deleted(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxdrop.InferenceSession(model("a = Relu(x) d = Dropout(a, p) y = Neg(d)").SerializeToString(), options)
    assert [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node] == ["Relu", "Neg"]


TELEMETRY = """
import os, onnxruntime
calls = []
onnxruntime.disable_telemetry_events = lambda: calls.append(1)
import onnxdrop
onnxdrop.InferenceSession("models/digits.onnx")
print(os.environ["ORT_DISABLE_TELEMETRY"], bool(calls))
"""


def test_the_library_turns_telemetry_off_even_after_onnxruntime_was_imported():
    # onnxruntime sends nothing while this other variable is set.
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment["ORT_RUNNING_UNIT_TESTS"] = "1"
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run([sys.executable, "-c", TELEMETRY], env=environment, cwd=root, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "True"], done.stderr
