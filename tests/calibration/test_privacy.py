"""A calibration and its exports travel. They hold no row, no hash of one, and no folder of the machine."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxdrop
from onnxdrop.errors import InputError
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


def closest(tables, rows):
    """The best correlation of any row with any line of the tables, once each column is standardised."""

    def standard(table):
        table = (table - table.mean(axis=0)) / (table.std(axis=0) + 1e-12)
        return table / (np.linalg.norm(table, axis=1, keepdims=True) + 1e-12)

    return np.median(np.max([(standard(rows) @ standard(table).T).max(axis=1) for table in tables], axis=0))


@pytest.mark.parametrize("method", ["mc", "one-pass"])
def test_a_model_with_no_hidden_layer_gets_novelty_without_its_rows(method):
    x = np.random.default_rng(1).normal(size=(400, 8)).astype(np.float32)
    calibration = onnxdrop.calibrate(LINEAR, {"x": x}, (x @ W).argmax(axis=1), method=method)
    assert calibration.record.novelty.rows <= 20
    assert closest([x[:200]], x[:200]) > 0.999
    assert closest(tables_in(calibration.mc_export(LINEAR).model, 8), x) < 0.8
    novel = [row["logits.novel"] for row in onnxdrop.infer(LINEAR, {"x": x[:50] * 9}, calibration=calibration).rows]
    assert np.mean(novel) > 0.95


def test_the_rows_in_an_older_calibration_stay_out_of_its_export():
    calibration = onnxdrop.Calibration.load(RELEASE / "calibrations/linear.json")
    exported = calibration.mc_export(RELEASE / "linear.onnx")
    assert "bank-left-out" in {each.code for each in exported.report.notices}
    assert not any("novel" in each.name for each in exported.model.graph.output)
    width = np.load(RELEASE / "labelled.npy").shape[1]
    assert max(map(len, tables_in(exported.model, width))) < calibration.record.novelty.rows


def test_a_calibration_grows_with_no_hash_of_each_row(tmp_path):
    x = np.random.default_rng(1).normal(size=(400, 8)).astype(np.float32)
    onnxdrop.calibrate(LINEAR, {"x": x}, (x @ W).argmax(axis=1)).save(tmp_path / "c.json")
    document = json.loads((tmp_path / "c.json").read_text())
    assert "fingerprints" not in document
    assert len(json.dumps(document["input_digest"])) < 80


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
    ("joined", "pooled"),
    [("Concat<axis=1>(s, h)", True), ("Concat<axis=1>(h, h)", None), ("Concat<axis=1>(t, t)", None)],
)
def test_features_that_hold_the_input_beside_hidden_ones_are_pooled(joined, pooled):
    body = f"s = Neg(x) a = MatMul(s, u) h = Relu(a) t = Add(s, h) f = {joined} d = Dropout(f, p) logits = MatMul(d, v)"
    random = np.random.default_rng(0)
    weights = {"u": random.normal(size=(8, 8)), "v": random.normal(size=(16, 3)), "p": 0.1}
    source, x = (
        build(f"g (float[n, 8] x) => (float[n, 3] logits) {{ {body} }}", **weights),
        random.normal(size=(200, 8)),
    )
    labels = onnxdrop.MonteCarlo(source).run_plain({"x": x})["logits"].argmax(1)
    assert onnxdrop.calibrate(source, {"x": x}, labels).record.novelty.pooled is pooled


def test_rows_of_one_number_cannot_be_read_from_the_reference_of_drift():
    source = build("g (float[n, 1] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=[[2]])
    x, new = np.random.default_rng(0).normal(5e4, 1e4, (2, 600, 1)).astype("f")
    calibration = onnxdrop.calibrate(source, {"x": x}, 2 * x + new / 9, method="one-pass")
    stored = np.frombuffer(calibration.record.reference["prediction"], "<f4") / 2
    assert np.mean(np.abs(stored - x).min(axis=0) < 0.05) < 0.02
    assert [onnxdrop.drift(source, {"x": each}, calibration).drifted for each in (new, new + 5e3)] == [False, True]
