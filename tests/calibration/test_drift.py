"""Drift in the mix of classes, and in a table's columns."""

import json

import numpy as np
import onnx
import pytest
from scipy import stats

import onnxdrop
from onnxdrop.evaluation import two_samples
from tests.calibration.examples import build
from tests.calibration.splits import CLASSIFIER, MULTILABEL, classes, label_sets

ONCE = {"method": "one-pass"}


def test_classes_are_categories():
    model = build("g (float[n, 60] x) => (float[n, 60] logits) { logits = Relu(x) }")
    random = np.random.default_rng(0)

    def rows(labels):
        return {"x": np.float32(6 * np.eye(60)[labels] + random.normal(size=(len(labels), 60)))}

    fitted = onnxdrop.calibrate(model, rows(labels := random.integers(0, 60, 1500)), labels, **ONCE)
    same, halved = (onnxdrop.drift(model, rows(random.integers(0, 60 // by, 600) * by), fitted) for by in (1, 2))
    assert (same.drifted, halved.tests["prediction"].drifted) == (False, True)
    one = onnxdrop.drift(model, rows(np.r_[random.integers(0, 60, 600), [17] * 60]), fitted).tests["prediction"]
    assert (one.drifted, one.of, one.now) == (True, "17", pytest.approx(0.1, abs=0.03))


def test_a_label_that_vanishes_is_named():
    (x, y), new = label_sets(1500, 0), label_sets(1500, 1)[0]
    fitted = onnxdrop.calibrate(MULTILABEL, {"x": x}, y, class_names=[*"abcd"], **ONCE)
    assert not onnxdrop.drift(MULTILABEL, {"x": new}, fitted).drifted
    without = new[onnxdrop.MonteCarlo(MULTILABEL).run_plain({"x": new})["y"][:, 1] < 0.5]
    found = onnxdrop.drift(MULTILABEL, {"x": without}, fitted).tests["prediction"]
    assert (found.drifted, found.of, found.now) == (True, "b", 0)


def test_the_columns_that_moved_are_named(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(CLASSIFIER, "m.onnx")
    (x, y), new = classes(2000, 0), classes(800, 1)[0]
    np.savetxt("c.csv", np.c_[x, y], "%.9g", ",", header="a,b,age,d,income,f,label", comments="")
    assert cli("calibrate", "m.onnx", "c.csv", "--labels", "label", "--method", "one-pass", "-o", "c.json").status == 0
    assert onnxdrop.drift("m.onnx", {"x": new}, "c.json").columns == {}
    new[:, 2] += 0.5
    new[:, 4] *= 2
    # In another order, and after the calibration's own rows, which would hide the change.
    np.savetxt("new.csv", np.r_[x, new][:, ::-1], "%.9g", ",", header="f,income,d,age,b,a", comments="")
    found = json.loads(cli("drift", "m.onnx", "new.csv", "--calibration", "c.json", "--json").out)
    assert (found["drifted"], found["rows"], found["columns"].keys()) == (True, 800, {"age", "income"})
    assert found["columns"]["age"]["now"] - found["columns"]["age"]["before"] == pytest.approx(0.5, abs=0.15)
    assert "The columns that moved:" in cli("drift", "m.onnx", "new.csv", "--calibration", "c.json").out


def test_a_code_that_vanishes_is_found_where_the_mean_stays():
    model = build("g (float[n, 2] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=[[1], [0]])
    random = np.random.default_rng(0)
    x = np.float32(np.c_[random.normal(size=1000), random.integers(0, 11, 1000)])
    fitted = onnxdrop.calibrate(model, {"x": x}, x[:, 0] + random.normal(size=1000), **ONCE)
    new = np.float32(np.c_[random.normal(size=500), random.choice([0, 1, 2, 3, 4, 6, 7, 8, 9, 10], 500)])
    assert list(onnxdrop.drift(model, {"x": new}, fitted).columns) == ["x[1]"]


# The plain hashes of Oslo and Paris fall into one bin.
@pytest.mark.parametrize("towns", [["Oslo", "Turku", "Turku"], ["Oslo", "Turku", "Oslo"]])
def test_a_column_of_texts_is_named_and_none_of_them_is_stored(tmp_path, towns):
    model = build(
        """g (float[n, 1] age, string[n, 1] town) => (float[n, 1] y) {
            known = ai.onnx.ml.LabelEncoder<keys_strings = ["Oslo"], values_floats = [1.0], default_float = 0.0>(town)
            y = Add(age, known) }"""
    )
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    random = np.random.default_rng(0)

    def table(name, towns):
        cells = zip(random.normal(size=600), random.choice(towns, 600), random.normal(size=600), strict=True)
        (tmp_path / name).write_text("age,town,y\n" + "".join(f"{a},{town},{a + e}\n" for a, town, e in cells))
        return tmp_path / name

    fitted = onnxdrop.calibrate(model, table("c.csv", ["Oslo", "Turku", "Paris"]), "y", **ONCE)
    found = onnxdrop.drift(model, table("new.csv", towns), fitted).columns
    assert (list(found), found["town"].before) == (["town"], None)
    fitted.save(tmp_path / "c.json")
    assert "Turku" not in (tmp_path / "c.json").read_text()


def test_the_tests_are_scipys_where_those_hold():
    old, new = np.array([120, 200, 80, 300]), np.array([110, 130, 70, 190])
    assert two_samples.mix(old, new, 0.01) == pytest.approx(stats.chi2_contingency([old, new]).pvalue, rel=0.5)
    exact = stats.fisher_exact([[9, 191], [31, 269]], "less").pvalue
    assert two_samples.any_share(np.array([9]), 200, np.array([31]), 300) == pytest.approx(2 * exact)


@pytest.mark.parametrize("test", [two_samples.binned, lambda old, new: two_samples.mix(old, new, 0.1)])
def test_rare_categories_raise_no_more_alarms_than_they_should(test):
    random, shares = np.random.default_rng(0), 0.7 ** np.arange(24) * 0.3 / (1 - 0.7**24)
    alarms = [test(random.multinomial(400, shares), random.multinomial(15, shares)) <= 0.1 for _ in range(300)]
    assert np.mean(alarms) < 0.1 + 2 * np.sqrt(0.09 / 300)
