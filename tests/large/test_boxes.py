"""A detector in tiles."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import onnxdrop
from onnxdrop.origins import Scene
from onnxdrop.predict.tiles.pyramid import tile_count, tiles_of
from onnxdrop.tasks.boxes import Boxes
from onnxdrop.tasks.common.task import TilePart
from onnxdrop.tasks.detection.matching import Detected, gather, overlaps
from tests.calibration.examples import build

TILE = 64


def joined(image, least_side=0, missing=0, score=lambda boxes: np.full(len(boxes), 0.9)):
    """With a detector that boxes each blob that it sees, however little of it, and may stop short of a tile's edge."""

    def sample(tile):
        blobs = ndimage.find_objects(ndimage.label(tile > 0.5)[0])
        boxes = np.float64([[x.start, y.start, x.stop, y.stop] for y, x in blobs]).reshape(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) >= least_side].clip(missing, TILE - missing)
        fields = gather([Detected(boxes, np.outer(score(boxes), [1, 0]))] * 2)
        return Boxes()._detections({name: values[None] for name, values in fields.items()}, np.array([2]))

    scene = Scene(image.shape, (TILE, TILE), (True, True), (-2, -1), lambda: lambda a, b, c, d: image[a:c, b:d])
    parts = [TilePart(sample(tile), *place) for tile, place in tiles_of(scene)]
    assert len(parts) == tile_count(scene)
    return Boxes().joined(parts, image.shape).mean[0]


def painted(size, boxes):
    image = np.zeros(size, np.float32)
    for left, top, right, bottom in boxes:
        image[top:bottom, left:right] = 1
    return image


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(40, 400), st.integers(70, 400))
def test_each_object_is_found_once_and_whole(seed, height, width):
    random, boxes = np.random.default_rng(seed), np.zeros((0, 4), np.int64)
    for side in np.geomspace(min(height, width) * 0.7, 4, 30):
        sides = np.int64(side * random.uniform(0.7, 1.3, 2))
        box = np.tile(random.integers(0, (width, height) - sides + 1), 2) + np.r_[0, 0, sides]
        if not overlaps(boxes, [box + np.array([-9, -9, 9, 9])] * np.ones(1)).any():
            boxes = np.vstack([boxes, box])
    found = joined(painted((height, width), boxes))
    assert len(found) == len(boxes)
    assert overlaps(boxes, found).max(1).min() > 0.75


def test_a_thin_object_that_no_shrunk_image_shows_is_put_together():
    wanted = [[10, 101, 290, 104], [301, 20, 304, 250]]
    found = joined(painted((300, 350), wanted), least_side=3)
    assert sorted(found.tolist()) == wanted


def test_small_objects_that_a_shrunk_image_runs_together_stay_apart():
    wanted = [[left, top, left + 6, top + 6] for left in (3, 10, 17) for top in (3, 10, 17)]
    image = 2 * painted((130, 130), wanted)
    found = joined(image, score=lambda boxes: np.where(boxes[:, 2] - boxes[:, 0] == 6, 0.9, 0.6))
    assert sorted(found.tolist()) == wanted


def test_a_half_that_stops_short_of_its_tiles_edge_gives_way():
    wanted = np.array([[30, 30, 100, 100]])
    found = joined(painted((200, 200), wanted), missing=3)
    assert len(found) == 1
    assert overlaps(wanted, found) > 0.9


# It gives one box around all that is bright in each channel, which is its class.
AROUND = build(
    f"""net (float[n, 3, {TILE}, {TILE}] image) => (float[n, 3, 4] boxes, float[n, 3, 3] scores) {{
    g = Greater(image, half) b = Cast<to=1>(g) across = ReduceMax<axes=[2], keepdims=0>(b)
    down = ReduceMax<axes=[3], keepdims=0>(b) x = Mul(across, rising) y = Mul(down, rising) u = Mul(across, falling)
    v = Mul(down, falling) x2 = ReduceMax<axes=[2]>(x) y2 = ReduceMax<axes=[2]>(y) u2 = ReduceMax<axes=[2]>(u)
    v2 = ReduceMax<axes=[2]>(v) x1 = Sub(side, u2) y1 = Sub(side, v2) boxes = Concat<axis=2>(x1, y1, x2, y2)
    there = ReduceMax<axes=[2]>(across) many = Mul(there, ones) d = Dropout(many, ratio) m = ReduceMean<axes=[2]>(d)
    scaled = Mul(m, eye) logits = Sub(scaled, four) scores = Sigmoid(logits) }}""",
    half=0.5,
    rising=np.arange(1, TILE + 1),
    falling=np.arange(TILE, 0, -1),
    side=TILE,
    ones=np.ones(64),
    ratio=0.1,
    eye=6 * np.eye(3),
    four=4,
)


@pytest.mark.parametrize("size", [(230, 301), (50, 200)])
def test_a_detector_of_a_fixed_size_finds_small_and_large_objects(size):
    wanted = np.array([[58, 20, 70, 30], [40, 8, 180, size[0] - 2], [190, 40, 200, 50]])
    image = np.stack([painted(size, [box]) for box in wanted])[None]
    (row,) = onnxdrop.infer(AROUND, {"image": image}, task="boxes", box_format="xyxy", tile=TILE).rows
    found = sorted(row["objects"], key=lambda each: each["prediction"])
    assert [each["prediction"] for each in found] == [0, 1, 2]
    assert overlaps(wanted, np.array([each["box"] for each in found])).diagonal().min() > 0.9
    assert all(0.8 < each["confidence"] < 0.92 and each["mutual_information"] > 0 for each in found)


def test_an_empty_image_has_no_objects():
    image = np.zeros((1, 3, 100, 100), np.float32)
    assert onnxdrop.infer(AROUND, {"image": image}, task="boxes", box_format="xyxy", tile=TILE).rows[0]["objects"] == []


def test_a_detector_is_calibrated_in_tiles_and_writes_cocos_results(tmp_path):
    random = np.random.default_rng(0)
    corners = random.integers(0, 60, (31, 3, 2))
    boxes = np.concatenate([corners, corners + random.integers(12, 40, (31, 3, 2))], -1)
    images = np.stack([[painted((100, 100), [box]) for box in each] for each in boxes])
    labels = [np.column_stack([each + random.normal(0, 0.5, (3, 4)), range(3)]) for each in boxes[:30]]
    options = {"task": "boxes", "box_format": "xyxy", "samples": 2, "tile": TILE, "coverage": 0.8}
    calibration = onnxdrop.calibrate(AROUND, {"image": images[:30]}, labels, **options)
    output = tmp_path / "r.coco.json"
    onnxdrop.infer(AROUND, {"image": images[30:]}, calibration=calibration, fields="margin", output=output)
    found = sorted(json.loads(output.read_text()), key=lambda each: each["category_id"])
    assert [list(each) for each in found] == [["image_id", "category_id", "bbox", "score", "margin"]] * 3
    np.testing.assert_allclose([each["bbox"][:2] for each in found], corners[30], atol=2)
    assert all(0 < min(each["margin"]) < 6 for each in found)
