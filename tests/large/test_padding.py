"""Images whose sides the net does not take as they are."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.errors import InputError
from onnxdrop.runtime import memory
from tests.calibration.examples import build
from tests.large.nets import pictures, saved, unet, weights

SAMPLER = onnxdrop.MonteCarlo(unet(), 3, rate=0.1, sites="conv", row_keys="position")


def padded(images, multiple):
    return np.pad(images, [(0, 0), (0, 0), *((0, -side % multiple) for side in images.shape[2:])], "edge")


def plain(model, images):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": images})[0]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(1, 30))
def test_any_size_gives_what_the_padded_image_gives_over_it(height, width):
    images = pictures(2, height, width)
    found = SAMPLER.run({"image": images}, keep_samples=True)["logits"].fields()
    for name, wanted in SAMPLER.run({"image": padded(images, 4)}, keep_samples=True)["logits"].fields().items():
        np.testing.assert_array_equal(found[name], wanted[..., :height, :width] if wanted.ndim > 1 else wanted)
    wanted = plain(unet(), padded(images, 4))[..., :height, :width]
    np.testing.assert_allclose(SAMPLER.run_plain({"image": images})["logits"], wanted, atol=1e-4)


def scaling(down, up, last=False):
    moves = ("Transpose<perm=[0,3,1,2]>", "Transpose<perm=[0,2,3,1]>") if last else ("Identity",) * 2
    return build(
        f"""net (float[batch, {"h, w, 3" if last else "3, h, w"}] image) => (float[batch, a, b, c] logits) {{
        x = {moves[0]}(image) c = Conv<strides=[{down},{down}]>(x, w0) d = Dropout(c, ratio)
        y = ConvTranspose<strides=[{up},{up}]>(d, w1) logits = {moves[1]}(y) }}""",
        ratio=0.1,
        **weights(w0=(4, 3, down, down), w1=(4, 2, up, up)),
    )


@pytest.mark.parametrize(
    ("down", "up", "last", "shape"),
    [(4, 4, False, (2, 13, 22)), (4, 4, True, (13, 22, 2)), (2, 4, False, (2, 26, 44)), (8, 2, False, (2, 4, 6))],
)
def test_a_map_that_would_lose_the_last_pixels_covers_them(down, up, last, shape):
    images = pictures(1, 13, 22).transpose(0, 2, 3, 1) if last else pictures(1, 13, 22)
    estimate = onnxdrop.MonteCarlo(scaling(down, up, last), 2).run({"image": images})["logits"]
    assert estimate.probs.shape[1:] == shape
    assert estimate.entropy.shape[1:] == (shape[:2] if last else shape[1:])


def test_a_size_that_the_net_takes_is_left_as_it_is():
    images, model = pictures(1, 13, 22), scaling(4, 1)
    found = onnxdrop.MonteCarlo(model, 2).run_plain({"image": images})["logits"]
    np.testing.assert_allclose(found, plain(model, images), atol=1e-5)


def test_odd_sizes_are_calibrated_evaluated_and_written(cli, tmp_path):
    path, images = saved(unet(), tmp_path), pictures(30, 13, 18)
    masks = plain(unet(), padded(images, 4)).argmax(1)[:, :13, :18]
    result = onnxdrop.evaluate(path, {"image": images}, masks, samples=2, sites="conv", rate=0.02)
    assert result.metrics["accuracy"].one_pass.value == 1
    onnxdrop.calibrate(path, {"image": images}, masks, samples=2, sites="conv", rate=0.02).save(tmp_path / "c.json")
    np.save(tmp_path / "x.npy", pictures(2, 21, 10))
    done = cli("mc-infer", path, tmp_path / "x.npy", "--calibration", tmp_path / "c.json", "-o", tmp_path / "r.npz")
    assert done.status == 0, done.err
    assert np.load(tmp_path / "r.npz")["logits.prediction_set"].shape == (2, 21, 10, 3)


def test_an_image_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "most_bytes", lambda: 10**9)
    with pytest.raises(InputError, match=r"2,000 x 3,000 pixels needs about .* GB .* there are 1.0 GB. Give --tile"):
        SAMPLER.run({"image": np.zeros((1, 3, 2000, 3000), np.float32)})


@pytest.mark.parametrize("last", [False, True])
def test_large_maps_are_finished_in_slices_and_written_whole(tmp_path, last):
    images = pictures(1, 500, 600).transpose((0, 2, 3, 1) if last else (0, 1, 2, 3))
    onnxdrop.infer(scaling(1, 1, last), {"image": images}, samples=3, keep_samples=True, output=tmp_path / "r.npz")
    found = np.load(tmp_path / "r.npz")
    np.testing.assert_allclose(found["logits.mean"], found["logits.samples"].mean(0, np.float64), atol=1e-6)
    np.testing.assert_allclose(found["logits.std"], found["logits.samples"].std(0, np.float64, ddof=1), atol=1e-6)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("model", "last"), [(unet(own_dropout=True), False), (scaling(8, 2), False), (scaling(4, 4, True), True)]
)
def test_an_export_pads_as_a_live_run_does(model, last, portable):
    options = {"samples": 3, "seed": 0, "row_keys": "content", "task": "segmentation"}
    sampler, exported = onnxdrop.MonteCarlo(model, **options), onnxdrop.mc_export(model, portable=portable, **options)
    session = onnxdrop.InferenceSession(exported.model.SerializeToString())
    for size in ((16, 24), (13, 24), (16, 22), (9, 31)):
        feeds = {"image": pictures(2, *size).transpose(0, 2, 3, 1) if last else pictures(2, *size)}
        wanted = sampler.run(feeds)["logits"]
        for field in ("mean", "std", "entropy", "prediction"):
            (found,) = session.run([f"logits.{field}"], feeds)
            np.testing.assert_allclose(found, getattr(wanted, field), atol=1e-4)
