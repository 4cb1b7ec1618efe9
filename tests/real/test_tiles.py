"""Published nets in tiles, large image files, and what is drawn over them."""

import sys

import numpy as np
import onnx
import pytest
from matplotlib import cbook
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_image

import onnxdrop
from benchmarks.timing import run_measured
from onnxdrop.errors import InputError
from onnxdrop.tasks.common.findings import as_records
from onnxdrop.writers.overlays import write_boxes
from tests import gallery
from tests.large.nets import saved
from tests.large.test_tiles import local

pytestmark = pytest.mark.real


def predictions(model, inputs, folder, tiles, **options):
    sampler = onnxdrop.MonteCarlo(model, 2, rate=0, sites="auto,last=1")
    for tile in tiles:
        onnxdrop.infer(sampler, inputs, tile=tile, fields="prediction", output=folder / "r.npz", **options)
        with np.load(folder / "r.npz") as found:
            yield found[f"{sampler.outputs[0]}.prediction"]


def test_a_published_unet_of_a_fixed_size_keeps_its_classes(tmp_path):
    path, photo = gallery.cloud_unet()[0], load_sample_image("china.jpg")[None, :, :500]
    bands, opened = {"input_1": np.float32(photo[..., [2, 1, 0, 0]] / 255 - 0.35) / 0.28}, onnx.load(path)
    del opened.graph.value_info[:]
    for value in (opened.graph.input[0], opened.graph.output[0]):
        for axis, name in ((1, "height"), (2, "width")):
            value.type.tensor_type.shape.dim[axis].dim_param = name
    (whole,), (tiled,) = predictions(opened, bands, tmp_path, [None]), predictions(path, bands, tmp_path, [256])
    assert np.bincount(whole.ravel()).max() < 0.9 * whole.size
    assert (tiled == whole).mean() > 0.99


def test_a_text_detector_that_pools_over_the_page_keeps_its_classes(tmp_path):
    page = Image.new("RGB", (901, 703), "white")
    for line in range(12):
        font = ImageFont.load_default(16 + 2 * line)
        ImageDraw.Draw(page).text(
            (10 + 13 * line, 10 + 55 * line), f"Dropout in onnx files, line {line}", "black", font
        )
    page.save(path := tmp_path / "page.png")
    model = gallery.fetch("ch_PP-OCRv4_det_infer.onnx")
    whole, tiled = predictions(model, path, tmp_path, [None, 512], image_mean=0.5, image_std=0.5)
    assert whole.shape == (1, 703, 901)
    assert whole.mean() > 0.05
    assert (tiled == whole).mean() > 0.99


def test_a_yolov8_finds_each_face_once_whatever_its_size(tmp_path):
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        portrait = Image.open(file).convert("RGB").crop((100, 40, 420, 400))
    places = [(20, 50, 640), *((700 + 165 * x, 30 + 260 * y + 9 * x, 110 + 10 * y) for x in range(3) for y in range(3))]
    sheet = Image.new("RGB", (1201, 803), (120, 130, 150))
    for left, top, width in places:
        sheet.paste(portrait.resize((width, width * 9 // 8)), (left, top))
    sheet.save(path := tmp_path / "faces.png")
    (row,) = onnxdrop.infer(gallery.fetch("320n.onnx"), path, tile=320, samples=4).rows
    boxes = np.array([each["box"] for each in row["objects"]])
    assert len(boxes) == len(places)
    for left, top, width in places:
        (box,) = boxes[((boxes >= [left, top] * 2) & (boxes <= [left + width, top + 1.2 * width] * 2)).all(1)]
        assert (box[2:] - box[:2] > 0.5 * width).all()


@pytest.mark.skipif(sys.platform != "linux", reason="the figure is that of Linux")
def test_fifty_megapixels_take_under_one_and_a_half_gigabytes(tmp_path):
    Image.fromarray(np.tile(load_sample_image("china.jpg"), (14, 14, 1))[:5774, :8661]).save(tmp_path / "a.jpg")
    command = [sys.executable, "-m", "onnxdrop.cli", "mc-infer", saved(local(), tmp_path), tmp_path / "a.jpg"]
    flags = ["--image-scale", "1/255", "--samples", 2, "--tile", 512, "--fields", "prediction,entropy"]
    _, peak = run_measured([*command, *flags, "-o", tmp_path / "r.npz"])
    assert peak < 1.5e9
    assert np.load(tmp_path / "r.npz")["logits.entropy"].shape == (1, 5774, 8661)


def test_a_calibration_holds_only_for_images_at_its_own_scale(tmp_path):
    photo = load_sample_image("china.jpg")
    crops = np.stack([photo[7 * at : 7 * at + 240, 9 * at : 9 * at + 320] for at in range(26)])
    paths = [tmp_path / f"{at}.png" for at in range(len(crops))]
    for path, crop in zip(paths, crops, strict=True):
        Image.fromarray(crop).save(path)
    scores = onnxdrop.MonteCarlo(local()).run_plain({"image": np.float32(crops).transpose(0, 3, 1, 2) / 50})["logits"]
    model, options = local("128, 128"), {"image_scale": 1 / 50, "samples": 2, "rate": 0.3}
    masks = (scores + np.random.default_rng(0).normal(0, 0.5, scores.shape)).argmax(1)
    with pytest.raises(InputError, match=r"made on resized images.*Calibrate again with --tile 128"):
        onnxdrop.infer(model, paths[:1], calibration=onnxdrop.calibrate(model, paths, masks, **options), tile=128)

    onnxdrop.calibrate(model, paths, masks, tile=128, class_names="a,b,c", **options).save(tmp_path / "c.json")
    onnxdrop.infer(model, paths[0], calibration=tmp_path / "c.json", output=tmp_path / "r.npz", overlays=tmp_path / "o")
    abstain = np.load(tmp_path / "r.npz")["logits.abstain"][0]
    with Image.open(tmp_path / "o" / "0-0.logits.abstain.png") as drawn:
        assert f"abstains: {abstain.mean():.1%}" in drawn.text["Description"]
        red, green, _ = np.int32(drawn).transpose(2, 0, 1)
    assert 0.05 < abstain.mean() < 0.95
    # The legend hides a corner.
    assert 0.85 < ((red - green > 100) == abstain).mean() < 1
    with Image.open(tmp_path / "o" / "0-0.logits.prediction.png") as drawn:
        assert any(f" {name}: " in drawn.text["Description"] for name in "abc")


def test_no_caption_covers_a_small_object(tmp_path):
    corners = np.random.default_rng(0).integers(0, 14, (40, 2)) * 25 + 20
    boxes = np.float64(np.unique(np.hstack([corners, corners + 14]), axis=0))
    ones = np.ones(len(boxes))
    objects = as_records(box=boxes, box_std=0 * boxes, prediction=np.int64(ones), confidence=ones, share=ones)
    write_boxes(tmp_path / "a.png", objects, np.full((500, 700, 3), 100, np.uint8))
    is_painted = (np.asarray(Image.open(tmp_path / "a.png")) != 100).any(2)
    for left, top, right, bottom in np.int64(boxes):
        assert not is_painted[top + 2 : bottom - 2, left + 2 : right - 2].any()
    assert is_painted[:400, :400].sum() > 300 * len(boxes)
