"""Regression by pixel, such as depth."""

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.errors import InputError, OptionError
from tests.calibration.examples import build
from tests.calibration.splits import DEPTH, applied, depths

X, Y = depths(60, 0)
QUICK = {"task": "regression", "samples": 8}


def ending(body, shape, **weights):
    return build(f"g (float[n, 1, h, w] x) => (float[{shape}] y) {{ d = Dropout(x, p) {body} }}", p=0.1, **weights)


# Each with what turns depths into its labels, and into the shape of its output.
FORMS = {
    "one channel": (DEPTH, lambda y: y, lambda y: y[:, None]),
    "no channel": (ending("y = ReduceMean<axes = [1], keepdims = 0>(d)", "n, h, w"), lambda y: y, lambda y: y),
    "two channels": (
        ending("y = Conv(d, k)", "n, 2, h, w", k=np.reshape([1, 100], (2, 1, 1, 1))),
        lambda y: y[..., None] * [1, 100],
        lambda y: np.stack([y, 100 * y], 1),
    ),
    "channels last": (
        ending(
            "c = Conv(d, k) y = Transpose<perm = [0, 2, 3, 1]>(c)", "n, h, w, 2", k=np.reshape([1, 100], (2, 1, 1, 1))
        ),
        *[lambda y: y[..., None] * [1, 100]] * 2,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_intervals_hold_follow_the_spread_and_are_exported(form, tmp_path):
    model, as_labels, as_output = FORMS[form]
    onnxdrop.calibrate(model, {"x": X}, as_labels(Y), **QUICK).save(tmp_path / "c.json")
    calibration, (new, truth) = onnxdrop.Calibration.load(tmp_path / "c.json"), depths(300, 1)
    result = applied(calibration, model, new)
    assert 0.88 < np.mean((result.lower <= as_output(truth)) & (as_output(truth) <= result.upper)) < 0.98
    assert result.abstain.shape == truth.shape
    width = (result.upper - result.lower) / as_output(np.ones_like(truth))
    assert width[as_output(new[:, 0]) / as_output(np.ones_like(truth)) > 5].mean() > 1.05 * width.mean()
    exported = calibration.mc_export(model, portable=True).model
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    for output, values in zip(session.get_outputs(), session.run(None, {"x": new[:5]}), strict=True):
        live = getattr(result, output.name.partition(".")[2])[:5]
        assert values.shape == live.shape
        np.testing.assert_allclose(values, live, 1e-4, 1e-5, err_msg=output.name)


def test_holes_are_left_out_and_the_figures_are_of_the_other_pixels():
    holes = np.random.default_rng(0).random(Y.shape) < 0.3
    by_nan = onnxdrop.calibrate(DEPTH, {"x": X}, np.where(holes, np.nan, Y), **QUICK)
    by_zero = onnxdrop.calibrate(DEPTH, {"x": X}, np.where(holes, 0, Y), ignore_index=0, **QUICK)
    assert by_nan.record.monte_carlo == by_zero.record.monte_carlo
    new, truth = depths(60, 1)
    found = onnxdrop.evaluate(DEPTH, {"x": new}, np.where(holes, 0, truth), calibration=by_zero)
    result = applied(by_zero, DEPTH, new)
    inside = (result.lower[:, 0] <= truth) & (truth <= result.upper[:, 0])
    assert found.metrics["rmse"].one_pass.value == pytest.approx(np.sqrt(np.mean((new[:, 0] - truth)[~holes] ** 2)))
    assert found.metrics["coverage"].monte_carlo_calibrated.value == pytest.approx(
        inside.mean((1, 2), where=~holes).mean()
    )
    assert "have the truth in their interval" in found.guarantee
    assert onnxdrop.evaluate(DEPTH, {"x": X}, Y, **QUICK).metrics["width"].monte_carlo_calibrated.value > 0


def test_what_is_no_map_of_values_is_refused():
    with pytest.raises(InputError, match="the labels look like masks"):
        onnxdrop.calibrate(DEPTH, {"x": X}, Y > 5)
    with pytest.raises(OptionError, match="--risk bounds the error among answered rows"):
        onnxdrop.calibrate(DEPTH, {"x": X}, Y, risk=0.1, max_error=1, **QUICK)
    with pytest.raises(InputError, match=r"is 6 x 4 pixels, but its image is 6 x 8"):
        onnxdrop.calibrate(DEPTH, {"x": X}, Y[..., :4], **QUICK)


@pytest.mark.real
def test_depths_come_from_files_and_go_to_overlays(cli, tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    onnx.save(DEPTH, "m.onnx")
    for folder, maps in (("images", np.uint8(X[:, 0] * 20)), ("depths", np.uint16(Y * 2000))):
        (tmp_path / folder).mkdir()
        for at, values in enumerate(maps):
            Image.fromarray(values).save(f"{folder}/{at}.png")
    reading = ("m.onnx", "images", "--image-scale", 100, "--task", "regression", "--samples", 8)
    assert cli("calibrate", *reading, "--labels", "depths", "-o", "c.json").status == 0
    assert cli("evaluate", *reading, "--labels", "depths", "--report", "r.html").status == 0
    assert (tmp_path / "r.html").read_text().count("data:image/png") == 20
    done = cli("mc-infer", "m.onnx", "images/7.png", "--calibration", "c.json", "--overlays", "drawn")
    assert "mean_abstain" in done.out
    drawn = {path.name.split(".")[2]: np.asarray(Image.open(path), float) for path in (tmp_path / "drawn").iterdir()}
    assert drawn.keys() == {"mean", "std", "predictive_std", "abstain"}
    assert np.corrcoef(drawn["mean"][..., 0].ravel(), X[7].ravel())[0, 1] > 0.8
