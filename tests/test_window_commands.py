"""The worked example, and the commands on models that hold WindowSparse."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import onnxdrop
from onnxdrop import schema
from tests.window_cases import make_case

MODELS = Path(__file__).parents[1] / "models"
EXAMPLE = MODELS / "windowed.onnx"
IMAGES = np.loadtxt(MODELS / "digits.csv", np.float32, delimiter=",")
LABELS = np.loadtxt(MODELS / "digits-labels.csv")

# Starts come from outside, and nothing declares the shapes between the nodes.
BARE = """<ir_version: 8, opset_import: ["" : 17, "ai.onnxdrop.sparse" : 1]>
bare (float[N, 5] x, int64[N] a, int64[N] c) => (float[N, 5] y) {
    linear = ai.onnxdrop.sparse.WindowSparse <output_window = 8> (x, w, a, c, b)
    hidden = Relu(linear)
    y = ai.onnxdrop.sparse.WindowSparse <output_window = 5> (hidden, w2, c, a, b2)
}"""


def logits(path):
    return onnxdrop.InferenceSession(path).run(None, {"x": IMAGES})[0]


def right(scores):
    return np.count_nonzero(scores.argmax(axis=1) == LABELS)


def layers(path):
    return [node for node in onnx.load(path).graph.node if node.domain == schema.SPARSE_DOMAIN]


def test_the_example_scores_what_its_page_says():
    section = (MODELS / "README.md").read_text().split("## Windowed digits")[1]
    assert f"gets {right(logits(EXAMPLE))} of the 360" in section


@pytest.mark.real
def test_the_script_trains_the_example(tmp_path):
    runpy.run_path(str(MODELS / "build_windowed.py"))["main"](tmp_path)
    assert right(logits(tmp_path / "windowed.onnx")) >= 0.94 * 360


def test_inspect_finds_the_dropout(cli):
    outcome = cli("inspect", EXAMPLE, "--json")
    assert outcome.status == 0
    assert len(json.loads(outcome.out)["dropouts"]) == 1


def test_strip_keeps_the_layers_and_the_results(cli, tmp_path):
    path = tmp_path / "stripped.onnx"
    assert cli("strip", EXAMPLE, "-o", path, "--verify").status == 0
    assert "Dropout" not in {node.op_type for node in onnx.load(path).graph.node}
    assert len(layers(path)) == 2
    np.testing.assert_array_equal(logits(path), logits(EXAMPLE))


def test_enable_makes_it_random(cli, tmp_path):
    path = tmp_path / "live.onnx"
    assert cli("enable", EXAMPLE, "-o", path).status == 0
    first, second = logits(path), logits(path)
    assert not np.array_equal(first, second)
    assert right(first) >= 0.9 * 360


def test_the_portable_model_runs_without_the_library():
    feeds = {"x": IMAGES[:20], schema.KEYS: np.array([[1, row, 0, 0] for row in range(20)])}
    model = onnxdrop.enable(EXAMPLE, inputs=["keys"], portable=True).model.SerializeToString()
    plain = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(plain.run(None, feeds), onnxdrop.InferenceSession(model).run(None, feeds), atol=1e-4)


def test_mc_infer_doubts_the_digits_that_it_gets_wrong(cli, tmp_path):
    path = tmp_path / "result.npz"
    assert cli("mc-infer", EXAMPLE, MODELS / "digits.csv", "--seed", 0, "-o", path).status == 0
    result = np.load(path)
    probs, doubt = result["logits.probs"], result["logits.mutual_information"]
    wrong = probs.argmax(axis=1) != LABELS
    assert right(probs) >= 0.94 * 360
    assert doubt[wrong].mean() > 3 * doubt[~wrong].mean()


def test_mc_infer_adds_dropout_between_layers_whose_starts_are_inputs(cli, tmp_path):
    case, second = make_case(9, (30, 20), (8, 5)), make_case(1, (20, 30), (5, 8))
    model = onnx.parser.parse_model(BARE)
    weights = {"w": case.w, "b": case.b, "w2": second.w, "b2": second.b}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, tmp_path / "bare.onnx")
    feeds = {"x": case.x, "a": case.a, "c": case.c}
    np.savez(tmp_path / "rows.npz", **feeds)

    results = []
    for batch in (9, 2):
        path = tmp_path / f"{batch}.npz"
        options = ["--samples", 400, "--seed", 0, "--rate", 0.2, "--task", "regression", "--batch-size", batch]
        outcome = cli("mc-infer", tmp_path / "bare.onnx", tmp_path / "rows.npz", *options, "-o", path)
        assert outcome.status == 0, outcome.err
        results.append(np.load(path))
    np.testing.assert_array_equal(results[0]["y.mean"], results[1]["y.mean"])
    # The last layer is linear, so the samples' mean tends to the plain output.
    (plain,) = onnxdrop.InferenceSession(tmp_path / "bare.onnx").run(None, feeds)
    assert results[0]["y.std"].min() > 0
    assert (np.abs(results[0]["y.mean"] - plain) < 5 * results[0]["y.stderr"]).all()
