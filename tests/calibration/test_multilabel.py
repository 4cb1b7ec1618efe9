"""Rows with any number of labels."""

import csv
import json

import numpy as np
import onnx
import pytest
from sklearn import metrics

import onnxdrop
from onnxdrop.errors import InputError, OptionError
from tests.calibration.splits import MULTILABEL, applied, label_sets

NAMES = ["cat", "dog", "sea lion", "eel"]
X, Y = label_sets(200, 0)
LISTS = [[NAMES[at] for at in np.flatnonzero(row)] for row in Y]
ONCE = {"method": "one-pass", "class_names": NAMES}


@pytest.fixture(scope="module")
def wanted():
    return onnxdrop.calibrate(MULTILABEL, {"x": X}, Y, **ONCE).record.monte_carlo


@pytest.mark.parametrize(
    "labels",
    [
        Y.astype(bool),
        Y.tolist(),
        LISTS,
        list(map(set, LISTS)),
        [np.flatnonzero(row) for row in Y],
        list(map("|".join, LISTS)),
        [", ".join(row).upper() for row in LISTS],
        list(map(str, LISTS)),
        [" ".join(map(str, np.flatnonzero(row))) or "-" for row in Y],
        [" ".join(map(str, row)) for row in Y],
        np.where(Y, "x", ""),
        np.where(Y, "Yes", "No"),
    ],
)
def test_labels_in_any_form_give_one_fit(labels, wanted):
    assert onnxdrop.calibrate(MULTILABEL, {"x": X}, labels, **ONCE).record.monte_carlo == wanted


def lines(header, rows):
    return "".join(f"{line}\n" for line in [*filter(None, [header]), *rows])


FEATURES = [",".join(map(repr, row)) for row in X.tolist()]
FILES = {
    "marks.csv": lines("", (",".join(map(str, row)) for row in Y)),
    "named in another order.csv": lines("eel,Sea Lion,dog,cat", (",".join(map(str, row[::-1])) for row in Y)),
    "among others.csv": lines("by,cat,dog,sea lion,eel", ("Ann," + ",".join(map(str, row)) for row in Y)),
    "lists.txt": lines("", map(",".join, LISTS)),
    "lists.json": json.dumps(LISTS),
    "lists.jsonl": lines("", (json.dumps({"labels": row}) for row in LISTS)),
    "lists.csv": lines("id,labels", (f"{at},{'|'.join(row)}" for at, row in enumerate(LISTS))),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_labels_gives_that_fit(name, wanted, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    assert onnxdrop.calibrate(MULTILABEL, {"x": X}, tmp_path / name, **ONCE).record.monte_carlo == wanted


def test_columns_in_another_order_need_every_name(wanted, tmp_path):
    path = tmp_path / "LABELS.CSV"
    path.write_text(FILES["named in another order.csv"].replace("Sea Lion", "seal"))
    with pytest.raises(InputError, match="'cat' is not in the model's order"):
        onnxdrop.calibrate(MULTILABEL, {"x": X}, path, **ONCE)
    path.write_text(lines("cat,dog,seal,eel", (",".join(map(str, row)) for row in Y)))
    assert onnxdrop.calibrate(MULTILABEL, {"x": X}, path, **ONCE).record.monte_carlo == wanted


def test_a_column_is_picked_from_a_file_that_is_named_in_capitals(wanted, tmp_path):
    (path := tmp_path / "LABELS.CSV").write_text(FILES["lists.csv"])
    assert onnxdrop.calibrate(MULTILABEL, {"x": X}, f"{path}:labels", **ONCE).record.monte_carlo == wanted


def test_a_column_of_indices_is_no_decimal_number_and_may_be_empty(wanted, tmp_path):
    cells = (",".join(map(str, np.flatnonzero(row))) for row in Y)
    (tmp_path / "t.csv").write_text(lines("a,b,c,d,e,f,tags", map('{},"{}"'.format, FEATURES, cells)))
    assert onnxdrop.calibrate(MULTILABEL, tmp_path / "t.csv", "tags", **ONCE).record.monte_carlo == wanted


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (Y[:, :3], "has 4 labels, but a row has 3 marks"),
        (Y * 0.9, r"is 0\.9, but must be 0 or 1"),
        (np.where(np.eye(200, 4), "", Y.astype(str)), "label 0 of row 0 .* is ''"),
        ([*LISTS[:-1], ["cow"]], "a label of row 199 .* is 'cow', which is an unknown class"),
        (Y[::-1], "no better than chance"),
        (0 * Y, "no label applies"),
    ],
)
def test_bad_labels_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        onnxdrop.calibrate(MULTILABEL, {"x": X}, labels, **ONCE)


def test_two_labels_that_were_swapped_are_refused():
    x, y = label_sets(1500, 0)
    with pytest.raises(InputError, match="label 0 goes with the model's output 1"):
        onnxdrop.calibrate(MULTILABEL, {"x": x}, y[:, [1, 0, 2, 3]], **ONCE)
    with pytest.raises(OptionError, match="--sets is for a classifier"):
        onnxdrop.calibrate(MULTILABEL, {"x": x}, y, sets="aps", **ONCE)


def test_the_figures_are_scikit_learns(tmp_path):
    (x, y), (new, truth) = label_sets(1500, 0), label_sets(1000, 1)
    calibration = onnxdrop.calibrate(MULTILABEL, {"x": x}, y, recall=0.8, samples=4, class_names=NAMES)
    result = applied(calibration, MULTILABEL, new)
    assert (result.prediction_set >= result.prediction).all()
    assert (result.prediction >= (result.probs > 0.5)).all()
    assert (result.abstain == (result.prediction_set != result.prediction).any(axis=1) | result.novel).all()
    found = onnxdrop.evaluate(
        MULTILABEL, {"x": new}, truth, calibration=calibration, ood={"x": 9 * new}, by=truth[:, 0]
    )
    some = truth.any(axis=1)
    wanted = {
        "accuracy": metrics.accuracy_score(truth, result.prediction),
        "log_loss": metrics.log_loss(truth.ravel(), result.probs.ravel()),
        "brier": metrics.brier_score_loss(truth.ravel(), result.probs.ravel()),
        "precision": metrics.precision_score(truth, result.prediction, average="micro"),
        "recall": metrics.recall_score(truth[some], result.prediction[some], average="samples"),
        "coverage": metrics.recall_score(truth[some], result.prediction_set[some], average="samples"),
    }
    assert {name: found.metrics[name].monte_carlo_calibrated.value for name in wanted} == pytest.approx(wanted)
    assert found.metrics["log_loss"].monte_carlo_calibrated.value < found.metrics["log_loss"].monte_carlo.value
    for name, measure in (("recall", metrics.recall_score), ("precision", metrics.precision_score)):
        assert [getattr(found.by_class[each], name) for each in NAMES] == pytest.approx(
            measure(truth, result.prediction, average=None)
        )
    assert "the precision at a recall of 0.8" in found.summary
    assert found.ood_scores["novelty"].auroc.value > 0.99
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_table_of_results_lists_the_labels_that_the_recall_adds(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MULTILABEL, "m.onnx")
    np.savez("c.npz", x=X, y=Y)
    done = cli(
        "calibrate", "m.onnx", "c.npz", "--labels", "y", "--recall", 0.9, "--class-names", "a,b,c,d", "-o", "c.json"
    )
    assert "at least 90% of a row's true labels are predicted" in done.out
    assert cli("mc-infer", "m.onnx", "c.npz:x", "--calibration", "c.json", "-o", "r.csv").status == 0
    predicted = applied(onnxdrop.Calibration.load("c.json"), MULTILABEL, X).prediction
    with open("r.csv", encoding="utf-8") as file:
        listed = [row["y.label"] for row in csv.DictReader(file)]
    assert listed == ["|".join(np.array([*"abcd"])[each]) for each in predicted]
