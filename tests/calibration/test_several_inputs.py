"""Models with an input for each column, as scikit-learn's pipelines are exported."""

import numpy as np
import onnx
import pytest

import onnxdrop
from tests.calibration.examples import build

PIPELINE = build(
    """g (float[n, 1] age, float[n, 1] income, string[n, 1] town) => (float[n, 2] chances) {
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Rome"], zeros = 0>(town)
        shape = Constant<value_ints = [-1, 2]>()
        flat = Reshape(hot, shape)
        table = Concat<axis = 1>(age, income, flat)
        label, chances = ai.onnx.ml.LinearClassifier<classlabels_ints = [0, 1], post_transform = "SOFTMAX",
            coefficients = [0.0, 0.0, 0.0, 0.0, 2.0, 0.0, 1.0, -1.0], intercepts = [0.0, 0.0]>(table) }"""
)
PIPELINE.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 2))
RANDOM = np.random.default_rng(0)
AGE, INCOME = np.float32(RANDOM.normal(size=(2, 400, 1)))
ROWS = {"age": AGE, "income": INCOME, "town": RANDOM.choice(["Oslo", "Rome"], (400, 1)).astype(object)}


@pytest.fixture(scope="module")
def fitted():
    labels = 2 * AGE + np.where(ROWS["town"] == "Oslo", 1, -1) + RANDOM.logistic(size=AGE.shape) > 0
    return onnxdrop.calibrate(PIPELINE, ROWS, labels[:, 0], method="one-pass")


def test_a_classifier_is_known_behind_an_encoder_that_refuses_made_up_categories(fitted):
    assert fitted.record.sampling["task"] == "classification"


def test_novelty_sees_all_that_the_estimator_does(fitted):
    rows = onnxdrop.infer(PIPELINE, ROWS | {"income": INCOME + 100}, calibration=fitted).rows
    assert all(row["chances.novel"] for row in rows)
    assert not any("novelty does not see" in notice for notice in fitted.record.notices)


def test_an_input_that_novelty_does_not_see_is_named():
    model = build("g (float[n, 1] age, float[n, 1] income) => (float[n, 1] y) { y = Add(age, income) }")
    fitted = onnxdrop.calibrate(model, {"age": AGE, "income": INCOME}, AGE + INCOME + 0.1, method="one-pass")
    assert any("novelty does not see 'income'" in notice for notice in fitted.record.notices)
