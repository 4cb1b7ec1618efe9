"""An exported detector lists what a live run does."""

import numpy as np
import pytest

import onnxdrop
from onnxdrop.errors import OptionError
from tests.tasks.detectors import HEIGHT, WIDTH, assert_lists, constant, detector, images, served
from tests.tasks.test_detector_outputs import OUTPUTS

FORMS = {"native": {}, "portable": {"portable": True}, "inline": {"portable": True, "inline": True}}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ending", ["yolo", "detr"])
def test_each_image_of_a_request_gets_its_objects(ending, form, tmp_path):
    model, options = detector(tmp_path, ending), {"task": "boxes", "class_names": list("abc"), "min_score": 0.6}
    for greys in ([0, 0.5, 0, 0.45], [0]):
        feeds = {"image": images(*greys)}
        found = served(model, feeds, **options, **FORMS[form])
        assert found["objects.count"].tolist() == [2 * bool(grey) for grey in greys]
        assert_lists(found, onnxdrop.infer(model, feeds, **options).rows)


@pytest.mark.parametrize("kind", ["YOLOv5", "YOLOX", "shares of the sides", "RT-DETR", "a score for each class"])
def test_other_heads(kind):
    model, feeds = constant(OUTPUTS[kind]), {"image": images(0.5)}
    found = served(model, feeds, task="boxes", samples=2, portable=True)
    assert found["objects.count"] == 3
    assert_lists(found, onnxdrop.infer(model, feeds, task="boxes", samples=2).rows)


def test_the_tensors_before_a_suppression_can_be_exported(tmp_path):
    model, feeds = detector(tmp_path, "one list"), {"image": images(0.5)}
    with pytest.raises(OptionError, match="name the tensors before that step with --outputs"):
        onnxdrop.mc_export(model, task="boxes")
    found = served(model, feeds, task="boxes", outputs=["corners", "chances"])
    assert_lists(found, onnxdrop.infer(detector(tmp_path, "yolo"), feeds, task="boxes").rows)


@pytest.mark.real
@pytest.mark.parametrize("reading", [{}, {"image_pad": "centre"}, {"image_pad": "top-left"}, {"image_resize": HEIGHT}])
def test_with_its_preprocessing_the_boxes_are_in_the_photos_pixels(reading, tmp_path):
    from PIL import Image

    photo = np.full((HEIGHT, 3 * WIDTH, 3), 120, np.uint8)
    Image.fromarray(photo).save(tmp_path / "a.png")
    model, options = detector(tmp_path, "yolo"), {"task": "boxes", "image_scale": 1 / 235, **reading}
    rows = onnxdrop.infer(model, tmp_path / "a.png", **options).rows
    assert len(rows[0]["objects"]) == (2 if "image_pad" in reading and reading["image_pad"] != "centre" else 3)
    assert_lists(served(model, {"image": photo[None]}, with_preprocessing=True, portable=True, **options), rows)
