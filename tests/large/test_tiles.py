"""Masks and maps of values in tiles."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.errors import InputError, OptionError
from onnxdrop.predict.tiles.grid import shortest_tile, starts_along, weights_along
from onnxdrop.predict.tiles.maps import Tiling
from onnxdrop.runtime import memory
from tests.calibration.examples import build
from tests.large.nets import pictures, saved, unet, weights
from tests.large.test_padding import scaling

CHANNELS = {"sites": "conv", "rate": 0.1, "samples": 4}


@pytest.fixture
def run(tmp_path):
    def fields(model, images, **options):
        onnxdrop.infer(model, {"image": images}, output=tmp_path / "r.npz", **options)
        with np.load(tmp_path / "r.npz") as found:
            return {name.partition(".")[2]: found[name] for name in found.files if "." in name}

    return fields


def local(size="height, width", pads=1, ending="Identity", output="logits", classes=3, dropout="Dropout(a, ratio)"):
    """It looks one pixel far, so that tiles can be exact."""
    return build(
        f"""net (float[batch, 3, {size}] image) => (float[batch, {classes}, rows, columns] {output}) {{
        b = Conv<pads=[{pads},{pads},{pads},{pads}]>(image, w0) a = Relu(b) d = {dropout} c = Conv(d, w1) e = Relu(c)
        z = Conv(e, w2) {output} = {ending}(z) }}""",
        **{"ratio": 0.3} if "ratio" in dropout else {},
        **weights(w0=(8, 3, 3, 3), w1=(8, 8, 1, 1), w2=(classes, 8, 1, 1)),
    )


def assert_alike(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        assert found[name].shape == values.shape, name
        if values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, atol=2e-4, rtol=1e-4, err_msg=name)
        else:
            assert (found[name] == values).mean() > 0.999, name


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(2, 12), st.sampled_from([1, 2, 8]), st.floats(0, 0.5))
def test_tiles_cover_a_side_and_their_weights_add_up(length, steps, multiple, share):
    tile, overlap = steps * multiple, int(share * steps * multiple)
    count, tile = len(starts_along(length, tile, overlap, multiple)), shortest_tile(length, tile, overlap, multiple)
    starts = np.array(starts_along(length, tile, overlap, multiple))
    assert len(starts) == count
    assert starts[0] == 0 <= starts[-1] + tile - length
    assert not (starts % multiple).any()
    assert all(0 < step <= tile - overlap for step in np.diff(starts))
    lengths, total = np.minimum(tile, length - starts), np.zeros(length)
    for start, each in zip(starts, weights_along(starts, lengths), strict=True):
        total[start : start + len(each)] += each
    np.testing.assert_allclose(total, 1)


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"classes": 1, "ending": "Sigmoid"},
        {"ending": "Sigmoid"},
        {"output": "depth", "classes": 1},
        {"pads": 0},
    ],
    ids=["classes", "one logit", "multilabel", "values", "unpadded"],
)
@pytest.mark.parametrize("keys", [{}, {"row_keys": "content"}, {"shared_masks": True}], ids=str)
def test_with_channel_dropout_tiles_give_every_field_of_the_whole_image(run, kind, keys):
    model, images = local(dropout="Identity(a)", **kind), pictures(2, 75, 101)
    wanted = run(model, images, **CHANNELS, **keys)
    assert wanted["std"].mean() > 0.01
    assert_alike(run(model, images, tile=32, **CHANNELS, **keys), wanted)


@pytest.mark.parametrize(("down", "up", "last"), [(4, 4, True), (2, 4, False), (4, 1, False)])
def test_maps_of_other_scales_and_layouts(run, down, up, last):
    images = pictures(1, 50, 67).transpose((0, 2, 3, 1) if last else (0, 1, 2, 3))
    model = scaling(down, up, last)
    assert_alike(run(model, images, tile=18, rate=0, samples=2), run(model, images, rate=0, samples=2))


@pytest.mark.parametrize("size", [(75, 101), (20, 90), (9, 11)])
@pytest.mark.parametrize("pads", [0, 1])
def test_a_model_of_a_fixed_size_takes_images_of_any(run, size, pads):
    images, options = pictures(2, *size), CHANNELS | {"output_covers": None if pads else "centre"}
    found = run(local("32, 32", pads, dropout="Identity(a)"), images, tile=32, **options)
    wanted = run(local(pads=pads, dropout="Identity(a)"), images, **options)
    assert found["entropy"].shape == wanted["entropy"].shape
    # The last pixels see the filling of a tile, where those of the whole image see the net's own zeros.
    assert_alike(*({n: v[..., :-1, :-1] for n, v in each.items() if v.ndim > 1} for each in (found, wanted)))


@pytest.mark.parametrize("tile", [7, 50])
def test_a_unet_keeps_its_classes(run, tile):
    images = pictures(1, 150, 203)
    found, wanted = (run(unet(), images, rate=0, samples=2, tile=each)["prediction"] for each in (tile, None))
    assert np.bincount(wanted.ravel()).max() < 0.9 * wanted.size
    assert (found == wanted).mean() > 0.99


@pytest.mark.parametrize("keys", [{}, {"shared_masks": True}], ids=str)
def test_element_dropout_neither_repeats_nor_shows_a_seam(run, keys):
    spread = run(local(), np.ones((1, 3, 200, 200), np.float32), tile=32, samples=20, **keys)["variance"][0, 0]
    spread = spread[2:-2, 2:-2] / spread[2:-2, 2:-2].mean() - 1
    assert max(abs(np.corrcoef(spread[:, :-by].ravel(), spread[:, by:].ravel())[0, 1]) for by in range(8, 64)) < 0.1
    assert max(np.abs(spread.mean(0)).max(), np.abs(spread.mean(1)).max()) < 0.12


def test_tiles_that_disagree_are_blended_smoothly(run):
    """Each tile's scores follow its own mean, and the image grows brighter to the right."""
    model = build(
        """net (float[n, 3, 256, 256] image) => (float[n, 3, 256, 256] logits) { m = GlobalAveragePool(image)
        z = Mul(image, zero) s = Add(z, m) logits = Dropout(s, ratio) }""",
        zero=0,
        ratio=0.1,
    )
    images = np.float32(np.broadcast_to(np.linspace(-4, 4, 1000), (1, 3, 8, 1000)) * np.reshape([1, 0, -1], (3, 1, 1)))
    found = run(model, images, tile=256, samples=2, rate=0)
    probs = found["probs"][0, 0, 0]
    assert np.abs(np.diff(probs)).max() < np.ptp(probs) / 15
    np.testing.assert_allclose(found["entropy"], -(found["probs"] * np.log(found["probs"])).sum(1), atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        "m = GlobalAveragePool({x}) g = Conv(m, w1) s = Sigmoid(g) {y} = Mul({x}, s)",
        "m = ReduceMean<axes=[2,3]>({x}) g = Conv(m, w1) {y} = Add({x}, g)",
        "{y} = InstanceNormalization({x}, scale, bias)",
        "m = Constant<value = int64[3] {{0, 2, -1}}>() g = Reshape({x}, m) s = InstanceNormalization(g, gains, shifts) "
        "z = Shape({x}) {y} = Reshape(s, z)",
    ],
    ids=["excitation", "pooled branch", "instance norm", "group norm"],
)
def test_layers_that_average_over_the_image_see_all_of_it(run, layer):
    second = re.sub(r"\b([mgsz])\b", r"\g<1>2", layer)
    model = build(
        f"""net (float[n, 3, h, w] image) => (float[n, 8, h, w] logits) {{ a = Conv<pads=[1,1,1,1]>(image, w0)
        {layer.format(x="a", y="b")} c = Relu(b) d = Dropout(c, ratio) {second.format(x="d", y="e")}
        logits = Conv(e, w1) }}""",
        ratio=0.1,
        **weights(w0=(8, 3, 3, 3), w1=(8, 8, 1, 1), scale=(8,), bias=(8,), gains=(2,), shifts=(2,)),
    )
    images = pictures(2, 75, 101) + np.linspace(-3, 3, 101, dtype=np.float32)
    assert_alike(run(model, images, tile=32, rate=0, samples=2), run(model, images, rate=0, samples=2))
    found, wanted = (run(model, images, tile=tile)["std"].mean() for tile in (32, None))
    assert found == pytest.approx(wanted, 0.1)


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_a_calibration_gives_what_it_gives_for_the_whole_image(run, task):
    model, images = local(dropout="Identity(a)"), pictures(30, 40, 45)
    scores = onnxdrop.MonteCarlo(model, **CHANNELS).run_plain({"image": images})["logits"]
    scores = scores + np.random.default_rng(0).normal(0, 0.5, scores.shape)
    labels = scores.argmax(1) if task == "segmentation" else scores
    whole, tiled = (
        onnxdrop.calibrate(model, {"image": images}, labels, task=task, tile=tile, **CHANNELS) for tile in (None, 32)
    )
    large = pictures(2, 75, 101, seed=1)
    wanted = run(model, large, calibration=whole)
    assert 0 < wanted["abstain"].mean() < 1
    assert_alike(run(model, large, calibration=whole, tile=32), wanted)
    assert_alike(run(model, large, calibration=tiled), wanted)
    assert_alike(run(model, large, calibration=tiled, fields="abstain"), {"abstain": wanted["abstain"]})


def test_evaluate_and_select_take_tiles():
    images, model = pictures(30, 40, 45), local("32, 32")
    masks = onnxdrop.MonteCarlo(local()).run_plain({"image": images})["logits"].argmax(1)
    assert (
        onnxdrop.evaluate(model, {"image": images}, masks, tile=32, samples=2).metrics["accuracy"].one_pass.value
        > 0.999
    )
    assert len(onnxdrop.select(model, {"image": images}, 3, tile=32, samples=2).rows) == 3


def test_a_stopped_run_resumes(cli, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", pictures(4, 300, 400))
    words = ("mc-infer", saved(local(), tmp_path), tmp_path / "x.npy", "--samples", 2, "--seed", 1, "--batch-size", 1)
    words, decoded, calls = (*words, "--fields", "prediction,probs", "--tile", 128, "-o"), Tiling.decoded, []

    def stopping(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return decoded(*arguments)

    monkeypatch.setattr(Tiling, "decoded", stopping)
    assert cli(*words, tmp_path / "r.npz").status != 0
    assert "a setting changed" in cli(*words[:-2], 64, "-o", tmp_path / "r.npz", "--resume").err
    assert "resumed after 2 rows" in cli(*words, tmp_path / "r.npz", "--resume").err
    assert len(calls) == 6
    cli(*words, tmp_path / "whole.npz")
    assert (tmp_path / "r.npz").read_bytes() == (tmp_path / "whole.npz").read_bytes()


def test_every_kind_of_array_file_gives_the_same(cli, tmp_path):
    images, path = np.uint8(np.clip(pictures(2, 40, 50) * 40 + 128, 0, 255)), saved(local(), tmp_path)
    np.save(tmp_path / "c.npy", images)
    np.save(tmp_path / "f.npy", np.asfortranarray(images))
    np.savez_compressed(tmp_path / "z.npz", image=images)
    np.save(tmp_path / "one.npy", images[0])
    options = ("--image-scale", "1/255", "--tile", 32, "--samples", 2, "--seed", 0, "--json")
    first, *others, one = (
        json.loads(cli("mc-infer", path, tmp_path / name, *options).out)["rows"]
        for name in ("c.npy", "f.npy", "z.npz", "one.npy")
    )
    assert others == [first, first]
    assert one == first[:1]


POOLED = build(
    """net (float[n, 3, h, w] image) => (float[n, 3] logits) { d = Dropout(image, ratio) p = GlobalAveragePool(d)
    logits = Flatten(p) }""",
    ratio=0.1,
)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (POOLED, {"tile": 16}, "'logits' has no height and width"),
        (local("32, 32"), {"tile": 64}, "takes exactly 32 x 32 pixels.*Give --tile 32"),
        (local(), {"tile": 0}, "tile must be an integer from"),
        (local(), {"tile": 16, "image_size": 64}, "--image-size has no effect"),
        (local(), {"tile": 16, "keep_samples": True}, "keeps no samples"),
    ],
)
def test_what_cannot_be_tiled_is_refused(model, options, message):
    with pytest.raises(OptionError, match=message):
        onnxdrop.infer(model, {"image": pictures(1, 40, 40)}, **options)


def test_fields_that_cannot_fit_are_refused(run, monkeypatch):
    monkeypatch.setattr(memory, "most_bytes", lambda: 10**6)
    with pytest.raises(InputError, match="Keep fewer, as with --fields"):
        run(local(), pictures(1, 200, 200), tile=64, samples=2)
    assert run(local(), pictures(1, 200, 200), tile=64, samples=2, fields="prediction,entropy")["entropy"].any()


def test_an_array_that_is_too_large_for_the_model_is_told_of_tiles():
    with pytest.raises(InputError, match="give --tile 32"):
        onnxdrop.infer(local("32, 32"), {"image": pictures(1, 40, 50)})
