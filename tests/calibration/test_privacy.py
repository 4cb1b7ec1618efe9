"""A calibration and its exports travel. They hold no row, no hash of one, and no folder of the machine."""

import base64
import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxdrop
from onnxdrop import model_io
from onnxdrop.errors import InputError
from onnxdrop.fits.features import is_hidden
from tests.calibration.examples import build
from tests.tasks.test_texts import TOKENS, save

RELEASE = Path(__file__).parents[1] / "released" / "51d25f8"
W = np.random.default_rng(0).normal(size=(8, 3))
LINEAR = build("g (float[n, 8] x) => (float[n, 3] logits) { d = Dropout(x, p) logits = MatMul(d, w) }", w=W, p=0.1)


def tables_in(model, width):
    """Every constant matrix with a side of that size, in the graph or in a node."""
    tensors = [
        *model.graph.initializer,
        *(each.t for node in model.graph.node for each in node.attribute if each.t.dims),
    ]
    arrays = (onnx.numpy_helper.to_array(each).astype(float) for each in tensors if len(each.dims) == 2)
    return [each for array in arrays for each in (array, array.T) if each.shape[1] == width]


def runs_in(document):
    """Every list of numbers in a calibration's file, with each binary array read as both kinds of float."""
    if isinstance(document, dict):
        return [run for value in document.values() for run in runs_in(value)]
    if isinstance(document, list):
        is_numbers = all(isinstance(each, int | float) for each in document)
        return [np.array(document, float)] if is_numbers else [run for each in document for run in runs_in(each)]
    with contextlib.suppress(ValueError, TypeError):
        data = base64.b64decode(document, validate=True)
        return [np.nan_to_num(np.frombuffer(data, kind)).astype(float) for kind in ("<f2", "<f4")]
    return []


def likeness(runs, row):
    """The best correlation of the row with any stretch of the runs."""
    windows = np.concatenate(
        [np.lib.stride_tricks.sliding_window_view(run, len(row)) for run in runs if len(run) >= len(row)]
    )
    windows = windows[np.isfinite(windows).all(axis=1)]
    windows, row = windows - windows.mean(axis=1, keepdims=True), row - row.mean()
    return np.abs(windows @ row / (np.linalg.norm(windows, axis=1) * np.linalg.norm(row) + 1e-300)).max()


def stored_runs(calibration, model, folder):
    """Those of its file, and the constants that its export adds to the model."""
    calibration.save(folder / "c.json")
    nodes = calibration.mc_export(model).model.graph.node
    constants = [onnx.numpy_helper.to_array(each.t) for node in nodes for each in node.attribute if each.t.dims]
    document = json.loads((folder / "c.json").read_text())
    columns = [[each["edges"][0], each["edges"][-1], each["mean"]] for each in document["histograms"].values()]
    return [*runs_in(document), *np.transpose(columns), *(each.ravel().astype(float) for each in constants)]


@pytest.mark.parametrize("hidden", ["Identity", "Relu"])
@pytest.mark.parametrize("rows", [60, 600])
def test_no_row_can_be_found_in_a_calibration_or_its_export(hidden, rows, tmp_path):
    random = np.random.default_rng(0)
    w, x = random.normal(size=(96, 3)), random.normal(size=(rows, 96)).astype(np.float32)
    body = f"a = MatMul(x, u) h = {hidden}(a) d = Dropout(h, p) logits = MatMul(d, w)"
    model = build(f"g (float[n, 96] x) => (float[n, 3] logits) {{ {body} }}", u=np.eye(96), w=w, p=0.1)
    # The rows that statistics give away most easily: one far out, one with columns of its own, and one in many copies.
    first, second, *copies = np.random.default_rng(0).permutation(rows)[rows // 2 - 12 : rows // 2]
    x[first] *= 1000
    own = 9 * np.abs(x[second, 64:])
    x[:, 64:] = 0
    x[second, 64:], x[copies[:6]] = own, x[copies[0]]
    features = np.maximum(x, 0) if hidden == "Relu" else x
    calibration = onnxdrop.calibrate(model, {"x": x}, (features @ w).argmax(axis=1), samples=4)
    assert calibration.record.novelty
    runs = stored_runs(calibration, model, tmp_path)
    sought = [*features[[first, *copies[:1], *range(20)], :64], features[second, 64:]]
    assert max(likeness(runs, row) for row in sought) < 0.9
    assert likeness([*runs, features.ravel() / 7], sought[0]) > 0.999


def test_that_search_finds_the_rows_in_an_older_bank():
    runs = runs_in(json.loads((RELEASE / "calibrations/linear.json").read_text()))
    assert np.median([likeness(runs, row) for row in np.load(RELEASE / "labelled.npy")]) > 0.99


@pytest.mark.parametrize("method", ["mc", "one-pass"])
def test_a_model_with_no_hidden_layer_finds_a_column_on_the_wrong_scale(method):
    units = 10.0 ** np.arange(-3, 5)
    model = build(
        "g (float[n, 8] x) => (float[n, 3] logits) { d = Dropout(x, p) logits = MatMul(d, w) }",
        w=W / units[:, None],
        p=0.1,
    )
    x = np.float32(np.random.default_rng(1).normal(5, 1, size=(400, 8)) * units)
    calibration = onnxdrop.calibrate(model, {"x": x}, (x / units @ W).argmax(axis=1), method=method)
    x[:, 1] *= 12
    assert (
        np.mean([row["logits.abstain"] for row in onnxdrop.infer(model, {"x": x}, calibration=calibration).rows]) > 0.95
    )


def test_the_rows_in_an_older_calibration_stay_out_of_its_export():
    calibration = onnxdrop.Calibration.load(RELEASE / "calibrations/linear.json")
    exported = calibration.mc_export(RELEASE / "linear.onnx")
    assert "bank-left-out" in {each.code for each in exported.report.notices}
    assert not any("novel" in each.name for each in exported.model.graph.output)
    width = np.load(RELEASE / "labelled.npy").shape[1]
    assert max(map(len, tables_in(exported.model, width))) < len(calibration.record.novelty.bank) // (2 * width + 2)


def test_only_the_sorted_scores_grow_with_the_rows(tmp_path):
    def numbers(rows):
        x = np.random.default_rng(1).normal(size=(rows, 8)).astype(np.float32)
        onnxdrop.calibrate(LINEAR, {"x": x}, (x @ W).argmax(axis=1), samples=2).save(tmp_path / "c.json")
        document = json.loads((tmp_path / "c.json").read_text())
        del document["reference"]
        for fit in ("monte_carlo", "one_pass"):
            document[fit] = {
                name: document[fit][name] for name in document[fit].keys() - {"conformal", "by_class", "bias"}
            }
        return sum(map(len, runs_in(document)))

    assert numbers(500) == numbers(5000)


@pytest.mark.real
def test_a_tokenizer_is_found_from_the_calibrations_folder_and_no_other_is_taken(tmp_path):
    (project := tmp_path / "secret-project").mkdir()
    model = save(project, "entities")
    texts, labels = ["Ada Love met", "in New York", "met Koln"] * 10, [[1, 2, 0], [0, 3, 4], [0, 5]] * 10
    calibration = onnxdrop.calibrate(model, {"text": texts}, labels, tokenizer=str(project))
    calibration.save(project / "c.json")
    assert "secret-project" not in (project / "c.json").read_text()
    assert b"secret-project" not in calibration.mc_export(model).model.SerializeToString()

    moved = shutil.move(project, tmp_path / "moved")
    given = (moved / model.name, {"text": texts[:2]})
    assert len(onnxdrop.infer(*given, calibration=moved / "c.json").rows) == 2
    (moved / "vocab.txt").write_text("\n".join(reversed(TOKENS)))
    with pytest.raises(InputError, match="rows that were read otherwise"):
        onnxdrop.infer(*given, calibration=moved / "c.json")


@pytest.mark.parametrize(
    ("joined", "hidden"),
    [("Concat<axis=1>(s, h)", False), ("Concat<axis=1>(h, h)", True), ("Concat<axis=1>(t, t)", True)],
)
def test_features_that_hold_the_input_beside_hidden_ones_are_not_hidden(joined, hidden):
    body = f"s = Neg(x) a = MatMul(s, u) h = Relu(a) t = Add(s, h) f = {joined} logits = MatMul(f, v)"
    source = build(f"g (float[n, 8] x) => (float[n, 3] logits) {{ {body} }}", u=np.eye(8), v=np.ones((16, 3)))
    assert is_hidden(model_io.load(source), "f") is hidden


def test_rows_of_one_number_cannot_be_read_from_the_reference_of_drift():
    source = build("g (float[n, 1] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=[[2]])
    x, new = np.random.default_rng(0).normal(5e4, 1e4, (2, 600, 1)).astype("f")
    calibration = onnxdrop.calibrate(source, {"x": x}, 2 * x + new / 9, method="one-pass")
    stored = np.frombuffer(calibration.record.reference["prediction"], "<f4") / 2
    assert np.mean(np.abs(stored - x).min(axis=0) < 0.05) < 0.02
    assert [onnxdrop.drift(source, {"x": each}, calibration).drifted for each in (new, new + 5e3)] == [False, True]
