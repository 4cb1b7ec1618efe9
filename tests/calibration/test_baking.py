import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop.engine.plan import Plan
from onnxdrop.fits.tables import from_estimate
from tests.mc.graphs import ints, model, normal

ROWS = 120
X = normal(ROWS, 6)


def net(ending, shape, columns, opset=18, gain=1, dtype="float"):
    """A model whose `z` is about X @ w, and that `w`."""
    w = normal(6, columns, seed=2) * gain
    cast = {"float": 1, "float16": 10, "double": 11}[dtype]
    graph = f"""g (float[N,6] x) => ({dtype}{shape} y) {{
        d = Dropout(x) z = MatMul(d, w) {ending} y = Cast<to={cast}>(e)
    }}"""
    return model(graph, opset, w=w, flat=ints(-1), cube=ints(0, 1, -1)), w


def labels_for(w, task):
    clean, rng = X @ (w / w.std()), np.random.default_rng(3)
    if task == "regression":
        return X @ w + rng.normal(size=clean.shape) * (X**2 @ w**2)
    clean = np.c_[np.zeros(ROWS), clean] if w.shape[1] == 1 else clean
    return (clean + rng.gumbel(size=clean.shape)).argmax(axis=1)


def assert_baked(source, labels, task, coverage=None, portable=False):
    calibration = onnxdrop.calibrate(source, {"x": X}, labels, task=task, rate=0.1, samples=4)
    exported = calibration.mc_export(source, coverage=coverage, portable=portable).model
    onnx.checker.check_model(exported, full_check=True)
    session = (onnxruntime if portable else onnxdrop).InferenceSession(exported.SerializeToString())
    # The calibration's own rows and seed, so that one of them sits exactly on each limit.
    actual = dict(zip([each.name for each in session.get_outputs()], session.run(None, {"x": X}), strict=True))
    result = calibration.apply(calibration.monte_carlo(source).run({"x": X})["y"], coverage=coverage)
    expected = {f"y.{field}": value for field, value in result.fields().items() if field != "samples_used"}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].shape, actual[name].dtype.kind) == (value.shape, value.dtype.kind), name
        np.testing.assert_allclose(actual[name] * 1.0, value * 1.0, rtol=1e-4, atol=1e-5, err_msg=name)
    return exported, result


@pytest.mark.parametrize(
    ("ending", "shape", "columns", "options"),
    [
        ("e = Identity(z)", "[N,5]", 5, {"opset": 9}),
        ("e = Identity(z)", "[N,5]", 5, {"dtype": "float16", "opset": 13}),
        ("e = Softmax(z)", "[N,2]", 2, {"gain": 30}),
        ("e = LogSoftmax(z)", "[N,5]", 5, {"dtype": "double"}),
        ("p = Softmax(z) e = Transpose(p)", "[5,N]", 5, {}),
        ("e = Reshape(z, cube)", "[N,1,5]", 5, {}),
        ("e = Identity(z)", "[N,1]", 1, {"gain": 10, "opset": 11}),
        ("e = Sigmoid(z)", "[N,1]", 1, {"gain": 4}),
        ("e = Reshape(z, flat)", "[N]", 1, {}),
    ],
)
def test_a_baked_classifier_gives_what_apply_gives(ending, shape, columns, options):
    source, w = net(ending, shape, columns, **options)
    _, result = assert_baked(source, labels_for(w, "classification"), "classification")
    assert 0 < result.abstain.mean() < 1


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize(("batch", "shape", "columns"), [("1", "[4]", 4), ("1", "", 1), ("N", "[N]", 1)])
def test_a_squeezed_output_is_baked_for_a_single_row(batch, shape, columns, task):
    w = normal(6, columns, seed=2)
    graph = f"g (float[{batch},6] x) => (float{shape} y) {{ d = Dropout(x) z = MatMul(d, w) y = Squeeze(z) }}"
    source = model(graph, w=w)
    calibration = onnxdrop.calibrate(source, {"x": X[:30]}, labels_for(w, task)[:30], task=task, samples=4)
    session = onnxdrop.InferenceSession(calibration.mc_export(source).model.SerializeToString())
    expected = calibration.apply(calibration.monte_carlo(source).run({"x": X[:1]})["y"]).fields()
    for output, value in zip(session.get_outputs(), session.run(None, {"x": X[:1]}), strict=True):
        wanted = expected[output.name.removeprefix("y.")]
        assert value.shape == wanted.shape
        np.testing.assert_allclose(value * 1.0, wanted * 1.0, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "shape", "columns", "opset"),
    [
        ("e = Identity(z)", "[N,3]", 3, 11),
        ("e = Transpose(z)", "[3,N]", 3, 18),
        ("e = Reshape(z, flat)", "[N]", 1, 13),
    ],
)
def test_a_baked_regressor_gives_what_apply_gives(ending, shape, columns, opset):
    source, w = net(ending, shape, columns, opset)
    _, result = assert_baked(source, labels_for(w, "regression"), "regression", coverage=0.8)
    assert 0 < result.abstain.mean() < 1


def test_a_threshold_far_under_the_precision_of_one_is_kept():
    source, _ = net("e = Identity(z)", "[N,3]", 3, gain=200)
    labels = onnxdrop.MonteCarlo(source, 4, rate=0.1, task="classification").run({"x": X})["y"].probs.argmax(axis=1)
    _, result = assert_baked(source, labels, "classification", coverage=0.3)
    fitted = onnxdrop.calibrate(source, {"x": X}, labels, task="classification", samples=4, rate=0.1, cover="rows")
    fit, estimate = fitted.record.monte_carlo, fitted.monte_carlo(source).run({"x": X})["y"]
    within = replace(fit, lenient=True).apply(from_estimate(estimate, "y"), 0.3)["prediction_set"].any(axis=1)
    assert result.probs.max(axis=1)[~within].max() == 1


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_row_with_nan_abstains(task):
    source, w = net("e = Identity(z)", "[N,3]", 3)
    exported = onnxdrop.calibrate(source, {"x": X}, labels_for(w, task), task=task, samples=4).mc_export(source).model
    session = onnxdrop.InferenceSession(exported.SerializeToString())
    assert session.run(["y.abstain"], {"x": np.where(np.eye(6), np.nan, X[:6])})[0].all()


def test_a_portable_loop_runs_without_the_library(monkeypatch):
    monkeypatch.setattr(Plan, "capacity", lambda *_: 2)
    source, w = net("e = Identity(z)", "[N,5]", 5)
    exported, result = assert_baked(source, labels_for(w, "classification"), "classification", portable=True)
    assert (ReferenceEvaluator(exported).run(["y.prediction_set"], {"x": X})[0] == result.prediction_set).all()


@pytest.fixture(scope="module")
def fitted(digits, tmp_path_factory):
    path = tmp_path_factory.mktemp("baking") / "fit.json"
    onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y, samples=8).save(path)
    return path


def test_the_command_equals_mc_infer(cli, digits, fitted, tmp_path):
    shared = ("--calibration", fitted, "--coverage", 0.99, "--seed", 7)
    report = json.loads(cli("mc-export", digits.model, *shared, "-o", tmp_path / "mc.onnx", "--json").out)
    assert (report["samples"], report["coverage"]) == (8, 0.99)
    cli("mc-infer", digits.model, digits.table, *shared, "-o", tmp_path / "rows.npz")
    expected = np.load(tmp_path / "rows.npz")
    actual = onnxdrop.InferenceSession(tmp_path / "mc.onnx").run(report["outputs"], {"x": digits.x})
    for name, value in zip(report["outputs"], actual, strict=True):
        np.testing.assert_allclose(value * 1.0, expected[name] * 1.0, rtol=1e-4, atol=1e-5, err_msg=name)
    assert expected["logits.prediction_set"].sum(axis=1).max() > 1


def test_what_cannot_be_baked_is_refused(cli, digits, fitted, tmp_path):
    onnx.save(net("e = Identity(z)", "[N,5]", 5)[0], other := tmp_path / "other.onnx")
    (adaptive := tmp_path / "a.json").write_text(fitted.read_text().replace('"tolerance": null', '"tolerance": 0.01'))
    for arguments, status, message in [
        ((other, "--calibration", fitted), 1, "made for another model"),
        ((digits.model, "--calibration", fitted, "--samples", 30), 2, "made with samples 8"),
        ((digits.model, "--calibration", fitted, "--coverage", 0.999), 1, "needs 999 held-out rows"),
        ((digits.model, "--calibration", adaptive), 2, "without --tolerance"),
        ((digits.model, "--coverage", 0.9), 2, "without --calibration"),
    ]:
        outcome = cli("mc-export", *arguments, "-o", tmp_path / "mc.onnx")
        assert (outcome.status, message in outcome.err, (tmp_path / "mc.onnx").exists()) == (status, True, False)
    assert "reads that file" in cli("mc-export", digits.model, "--calibration", fitted, "-o", fitted).err
    assert "reads that file" in cli("mc-export", other, "-o", other).err
