"""Published detectors, with no flags, beside their own packages."""

import numpy as np
import onnxruntime
import pytest
from matplotlib import cbook
from onnx import parser
from PIL import Image, ImageDraw, ImageFont

import onnxdrop
from onnxdrop.tasks.detection.matching import overlaps
from tests import detector_packages, gallery
from tests.tasks.detectors import assert_lists


def saved(folder, images):
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{at}.png" for at in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    return paths


@pytest.fixture
def portraits(tmp_path):
    """Wide, tall and square, and both smaller and larger than the model's input."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).convert("RGB")
    cuts = [photo.crop(box) for box in ((0, 60, 512, 381), (131, 0, 400, 600), (0, 0, 512, 512))]
    return saved(tmp_path, [*cuts, cuts[0].resize((1733, 1087)), cuts[1].resize((97, 216))])


@pytest.fixture
def pages(tmp_path):
    images = [Image.new("RGB", size, (230, 220, 160)) for size in ((1300, 500), (450, 1100), (900, 900))]
    for image in images:
        for at, letter in enumerate("AK4B"):
            place = np.multiply(image.size, 0.05 + 0.18 * at).tolist()
            ImageDraw.Draw(image).text(place, letter, (160, 20, 60 * at), ImageFont.load_default(190))
    return saved(tmp_path / "pages", images)


def table(row, *fields):
    return np.column_stack([[each[name] for each in row["objects"]] for name in fields])


def test_a_yolov8_finds_what_ultralytics_does(portraits, tmp_path):
    model = gallery.fetch("320n.onnx")
    rows = onnxdrop.infer(model, portraits, rate=0, samples=2).rows
    for row, wanted in zip(rows, detector_packages.ultralytics(model, portraits, tmp_path), strict=True):
        found = table(row, "box", "confidence", "prediction")
        assert found.shape == wanted.shape
        assert overlaps(found[:, :4], wanted[:, :4]).diagonal().min() > 0.95
        np.testing.assert_allclose(found[:, 4:], wanted[:, 4:], atol=0.02)


def test_an_rt_detr_gets_the_pixels_that_ultralytics_gives_it(portraits, tmp_path):
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17], metadata_props: ["task": "detect", "author": "Ultralytics",'
        '"head": "RTDETRDecoder"]> g (float[1, 3, 96, 128] x) => (float[1, 3, 96, 128] y) {y = Identity(x)}'
    )
    rows = onnxdrop.infer(model, portraits, task="regression", sites="x", rate=0, samples=2).rows
    for row, wanted in zip(rows, detector_packages.rt_detr_pixels((96, 128), portraits, tmp_path), strict=True):
        np.testing.assert_allclose(255 * np.moveaxis(row["y.mean"], 0, -1), wanted, atol=1.01)


def test_a_yolox_finds_what_its_package_does(pages, tmp_path):
    rows = onnxdrop.infer(gallery.fetch("common_det.onnx"), pages, rate=0, samples=2, min_score=0.1).rows
    for row, wanted in zip(rows, detector_packages.ddddocr(pages, tmp_path), strict=True):
        assert len(row["objects"]) == len(wanted) >= 2
        assert overlaps(table(row, "box"), wanted).max(axis=0).min() > 0.95


def test_dropout_does_not_raise_a_faces_confidence(portraits):
    model = gallery.fetch("320n.onnx")
    sampled, plain = onnxdrop.infer(model, portraits[:3]), onnxdrop.infer(model, portraits[:3], rate=0, samples=2)
    assert not sampled.notices
    ours, theirs = ([row["objects"][0]["confidence"] for row in each.rows] for each in (sampled, plain))
    assert -0.1 < np.mean(ours) - np.mean(theirs) < 0.02
    for one, other in zip(sampled.rows, plain.rows, strict=True):
        face, wanted = one["objects"][0], other["objects"][0]
        np.testing.assert_allclose(face["box"], wanted["box"], atol=10)
        assert min(face["box_std"]) > 0


@pytest.mark.parametrize("name", ["320n.onnx", "common_det.onnx"])
def test_a_served_file_takes_a_photo_and_lists_what_a_live_run_does(name, portraits, pages):
    model, photos = gallery.fetch(name), (portraits if name == "320n.onnx" else pages)[:2]
    exported = onnxdrop.mc_export(model, samples=4, portable=True, with_preprocessing=True).model
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    for photo in photos:
        values = session.run(None, {"image": np.asarray(Image.open(photo))[None]})
        found = dict(zip((each.name for each in session.get_outputs()), values, strict=True))
        assert found["objects.count"] > 0
        assert_lists(found, onnxdrop.infer(model, photo, rate=0.1, samples=4).rows)
