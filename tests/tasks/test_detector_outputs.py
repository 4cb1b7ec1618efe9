"""How the outputs of other people's detectors are read, and which are refused."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import onnxdrop
from onnxdrop.errors import InputError, ModelError
from onnxdrop.tasks.detection.formats import find_geometry
from onnxdrop.tasks.detection.hints import Hints
from onnxdrop.tasks.detection.lists import read_lines
from onnxdrop.tasks.detection.matching import Detected
from tests.tasks.detectors import CLASSES, HEIGHT, OBJECTS, WIDTH, constant, images

SCORES = expit([2.1, 2, 0.1])


def results(outputs, classes=None, metadata=(), **options):
    names = classes and list("abcdefg"[:classes])
    options |= {} if metadata else {"task": "boxes"}
    model = constant(outputs, **dict(metadata))
    return onnxdrop.infer(model, {"image": images(0.5)}, samples=2, class_names=names, **options)


def read(outputs, classes=None, **options):
    found = results(outputs, classes, **options).rows[0]["objects"]
    return Detected(*(np.array([each[name] for each in found]) for name in ("box", "probs")))


def centres(boxes):
    return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])


def filled(lines, count, filler=0.0):
    return np.float32([*lines, *np.full((count - len(lines), *np.shape(lines)[1:]), filler)])[None]


def yolox():
    """The three objects belong to the first cells of the finest map."""
    given = centres(OBJECTS) / 8
    return filled(
        np.c_[given[:, 0] - range(3), given[:, 1], np.log(given[:, 2:]), SCORES, HOT], 126, -0.0
    ) - np.float32(np.pad(np.ones((123, 4)), ((3, 0), (0, 4))))


HOT, SIDES = np.eye(3)[CLASSES], np.array([WIDTH, HEIGHT] * 2)
OUTPUTS = {
    "YOLOv5": {"y": filled(np.c_[centres(OBJECTS), np.sqrt(SCORES), HOT * np.sqrt(SCORES)[:, None]], 378)},
    "YOLOX": {"y": yolox()},
    "YOLOv10": {"y": filled([*np.c_[OBJECTS, SCORES, CLASSES], [1, 1, 9, 9, 0.01, 0]], 300)},
    "shares of the sides": {"y": filled(np.c_[centres(OBJECTS) / SIDES, HOT * SCORES[:, None]], 126).swapaxes(1, 2)},
    "padded with -1": {"y": filled(np.c_[OBJECTS, SCORES, CLASSES], 9, -1)},
    "padded with repeats": {"y": np.float32(np.c_[OBJECTS, SCORES, CLASSES][[0, 1, 2, 2, 2]])},
    "OpenVINO": {"y": filled(np.c_[[0] * 3, CLASSES, SCORES, OBJECTS / SIDES], 9)[None]},
    "MMDeploy": {"dets": filled(np.c_[OBJECTS, SCORES], 5), "labels": np.array([[*CLASSES, -1, -1]])},
    "TensorFlow": {
        "detection_boxes": filled((OBJECTS / SIDES)[:, [1, 0, 3, 2]], 5, 0.5) + np.float32([0, 0, 1e-7, 1e-7]),
        "detection_classes": filled(CLASSES, 5),
        "detection_scores": filled(SCORES, 5, 0.9),
        "num_detections": np.float32([3]),
    },
    "RT-DETR": {
        "logits": filled(np.where(HOT, np.c_[[2.1, 2, 0.1]], -9), 8, -9),
        "pred_boxes": filled(centres(OBJECTS) / SIDES, 8, 0.5),
    },
    "unnamed floats": {"a": filled(OBJECTS, 4), "b": filled(CLASSES, 4), "c": filled(SCORES, 4), "d": np.float32([3])},
    "landmarks": {
        "landmarks": filled(np.ones((3, 10)), 3),
        "b": filled(OBJECTS, 3),
        "c": filled(HOT * SCORES[:, None], 3),
    },
    "a count": {"y": filled(np.c_[OBJECTS, SCORES, CLASSES], 9, 1), "num_dets": np.float32([[3]])},
    "a score for each class": {"a": filled(OBJECTS, 50), "b": filled(HOT * SCORES[:, None], 50)},
}


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_outputs_of_other_detectors(kind, classes):
    boxes, scores = read(OUTPUTS[kind], classes)
    np.testing.assert_allclose(boxes, OBJECTS, atol=1e-4)
    np.testing.assert_allclose(scores.max(1), SCORES, atol=1e-6)
    assert scores.argmax(1).tolist() == CLASSES


def test_a_head_that_can_be_read_in_two_ways_needs_the_class_names():
    outputs = {"y": filled(np.c_[centres(OBJECTS), SCORES, HOT], 126)}
    with pytest.raises(ModelError, match=r"4 classes, or a box, an objectness and 3\. Give --class-names"):
        read(outputs)
    assert read(outputs, 3).scores.argmax(1).tolist() == CLASSES
    with pytest.raises(InputError, match="gives 2 names, but the detector has"):
        read(OUTPUTS["YOLOv5"], 2)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("count", range(8))
@pytest.mark.parametrize("classes", range(1, 6))
def test_no_number_of_detections_or_classes_changes_an_outputs_role(classes, count, batched):
    boxes, labels = np.float32(np.arange(count)[:, None] * 10 + [0, 0, 9, 8]), np.arange(count) % classes
    best = np.float32(0.9 - np.arange(count) / 100)
    probs = np.where(np.eye(classes)[labels], best[:, None], (1 - best[:, None]) / max(classes - 1, 1)).astype("f")
    for outputs in (
        {"conf": best, "dets": boxes, "labels": labels},
        {"0": boxes, "1": np.float32(labels), "2": best},
        {"boxes": boxes, "probs": probs, "labels": labels},
        {"scores": probs, "dets": boxes},
        {"y": np.float32(np.c_[boxes, best, labels, -np.ones((count, 32))])},
    ):
        given = {name: values[None] if batched else values for name, values in outputs.items()}
        found = read_lines(given, Hints(suppresses=True))
        np.testing.assert_allclose(found.boxes, boxes)
        np.testing.assert_allclose(found.scores.max(1), best)
        assert found.scores.argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize("background", [False, True])
def test_the_candidates_of_one_class_are_suppressed(background):
    scores = np.float32([[0.9], [0.7], [0.6], [0.8], [0.01], [0.01], [0.01], [0.01]])
    outputs = {
        "boxes": filled([*OBJECTS, OBJECTS[0] + 1], 8),
        "scores": np.c_[1 - scores, scores] if background else scores,
    }
    found = read(outputs | {"scores": outputs["scores"][None]}, 1)
    np.testing.assert_allclose(np.c_[found.boxes, found.scores], np.c_[OBJECTS, scores[:3]], atol=1e-5)


def test_a_name_too_few_is_no_objectness():
    with pytest.raises(InputError, match="gives 2 names, but the detector has 3"):
        read(OUTPUTS["shares of the sides"], 2)


def scattered(count, seed=0):
    """Small boxes all over the image, as corners."""
    generator = np.random.default_rng(seed)
    starts = generator.uniform(0, 0.8, (count, 2))
    return np.float32(np.c_[starts, starts + generator.uniform(0.02, 0.2, (count, 2))] * SIDES)


@given(st.integers(0, 2**32), st.integers(1, 200), st.booleans(), st.booleans())
def test_a_format_is_found_or_asked_for_and_never_mistaken(seed, count, is_centred, is_relative):
    corners = scattered(count, seed)
    boxes = (centres(corners) if is_centred else corners) / (SIDES if is_relative else 1)
    try:
        geometry = find_geometry("y", boxes, SIDES[:2], Hints(), None)
    except ModelError as error:
        assert "Give --box-format" in str(error)  # noqa: PT017
        assert count < 10
    else:
        np.testing.assert_allclose(geometry.corners(boxes, (HEIGHT, WIDTH)), corners, atol=1e-4)


def test_a_list_that_fits_both_formats_needs_the_flag():
    outputs = {"boxes": np.float32([[[40, 30, 60, 50]]]), "scores": np.float32([[0.9]]), "labels": np.int64([[0]])}
    with pytest.raises(ModelError, match=r"both as corners and as a centre and a size.* --box-format xyxy"):
        read(outputs)
    assert read(outputs, box_format="cxcywh").boxes.tolist() == [[10, 5, 70, 55]]


def test_a_raw_head_of_corners_is_told_from_one_of_centres():
    scores = np.zeros((126, 2))
    scores[7, 1] = 0.9
    found = read({"y": np.float32(np.c_[scattered(126), scores].T[None])})
    np.testing.assert_allclose(found.boxes, scattered(126)[7:8], atol=1e-4)


def test_an_ssds_logits_start_with_the_background():
    logits = np.tile(np.float32([4, -2, -2]), (1200, 1))
    logits[:2], boxes = [[0, 0, 3], [0, 0, 2]], scattered(1200)
    boxes[1] = boxes[0] + 0.1
    found = read({"boxes": boxes[None], "logits": logits[None]}, 2)
    np.testing.assert_allclose(np.c_[found.boxes, found.scores], [[*boxes[0], *np.exp([0, 3]) / (2 + np.exp(3))]], 1e-5)


@pytest.mark.parametrize("box_format", [None, "xyxy", "cxcywh"])
def test_offsets_from_anchors_are_refused(box_format):
    offsets = np.random.default_rng(0).normal(size=(1, 300, 4)).astype("f")
    with pytest.raises(ModelError, match=r"holds no boxes.* offsets from anchors"):
        read({"boxes": offsets, "scores": np.full((1, 300, 2), 0.3, "f")}, box_format=box_format)


def test_distances_from_anchors_are_refused():
    distances = np.random.default_rng(0).uniform(1, 12, (1, 300, 4)).astype("f")
    with pytest.raises(ModelError, match="holds no boxes"):
        read({"boxes": distances, "scores": np.full((1, 300, 2), 0.3, "f")})


ANGLES = np.float32([0.3, -0.6, 2.1])
NAMED = {"author": "Ultralytics", "names": "{0: 'a', 1: 'b', 2: 'c'}"}


@pytest.mark.parametrize(
    ("table", "metadata"),
    [
        (filled(np.c_[centres(OBJECTS), SCORES, CLASSES, ANGLES], 300), {}),
        (filled(np.c_[centres(OBJECTS), SCORES, CLASSES, SCORES], 300), NAMED | {"task": "obb", "end2end": "True"}),
        (filled(np.c_[centres(OBJECTS), HOT, ANGLES], 126).swapaxes(1, 2), {}),
        (filled(np.c_[centres(OBJECTS), HOT, SCORES], 126).swapaxes(1, 2), NAMED | {"task": "obb"}),
    ],
)
def test_rotated_boxes_are_refused(table, metadata):
    with pytest.raises(ModelError, match="angle"):
        read({"y": table}, metadata=metadata)


@pytest.mark.parametrize(("task", "extra"), [("detect", 0), ("segment", 32), ("pose", 51), ("pose", 2)])
@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_a_model_that_says_that_it_detects_needs_no_task_and_draws_no_notice(task, extra, is_end_to_end):
    rest = np.random.default_rng(0).normal(size=(3, extra)) * 9
    if is_end_to_end:
        outputs = {"y": filled(np.c_[OBJECTS, SCORES, CLASSES, rest], 300)}
    else:
        outputs = {"y": filled(np.c_[centres(OBJECTS), HOT * SCORES[:, None], rest], 126).swapaxes(1, 2)}
    outputs |= {"masks": np.zeros((1, 32, 16, 24), "f")} if task == "segment" else {}
    found = results(outputs, metadata=NAMED | {"task": task, "end2end": str(is_end_to_end)})
    np.testing.assert_allclose([each["box"] for each in found.rows[0]["objects"]], OBJECTS, atol=1e-4)
    assert [each["label"] for each in found.rows[0]["objects"]] == ["c", "a", "b"]
    assert {each.code for each in found.notices} <= {"sites", "no-spread"}


@pytest.mark.parametrize("is_end_to_end", [False, True])
def test_a_known_detectors_faint_boxes_may_be_nonsense(is_end_to_end):
    boxes = np.random.default_rng(0).normal(20, 30, (126, 4))
    boxes[:3], scores = OBJECTS if is_end_to_end else centres(OBJECTS), np.r_[SCORES, [0.01] * 123]
    table = np.c_[boxes, scores, 0 * scores] if is_end_to_end else np.c_[boxes, np.outer(scores, [1, 0, 0])].T
    found = read({"y": np.float32([table])}, metadata=NAMED | {"task": "detect", "end2end": str(is_end_to_end)})
    np.testing.assert_allclose(found.boxes, OBJECTS, atol=1e-4)


def test_a_list_with_masks_needs_no_metadata():
    rest = np.random.default_rng(0).normal(size=(3, 32))
    np.testing.assert_allclose(read({"y": filled(np.c_[OBJECTS, SCORES, CLASSES, rest], 300)}).boxes, OBJECTS)


@pytest.mark.parametrize(
    ("metadata", "count"),
    [({}, 1), (NAMED | {"task": "detect"}, 2), ({"stride": "32", "names": NAMED["names"]}, 1)],
    ids=["unknown", "Ultralytics", "YOLOv5"],
)
def test_boxes_are_suppressed_as_the_models_own_package_does(metadata, count):
    table = filled([[40, 30, 40, 20, 0.9, 0, 0], [50, 30, 40, 20, 0.8, 0, 0]], 126).swapaxes(1, 2)
    assert len(read({"y": table}, metadata=metadata).boxes) == count
