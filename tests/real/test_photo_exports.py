"""An export with preprocessing gives its model the very values that an image file does."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import sklearn.datasets
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import onnxdrop
from onnxdrop.data import ReadOptions, Source
from onnxdrop.data.feed import Context
from onnxdrop.data.photo_nodes import write_photo_input
from onnxdrop.errors import InputError
from onnxdrop.graph import flow
from onnxdrop.schema import FRAME
from onnxdrop.signature import InputSpec
from tests import published, real_models
from tests.mc.graphs import model, normal

SIDES = st.integers(1, 40) | st.integers(1, 400)
FLOAT, BYTE = np.dtype(np.float32), np.dtype(np.uint8)
SHAPES = [("n", 3, "h", "w"), ("n", "h", "w", 3), ("n", 1, "h", "w")]


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def assert_same_feeds(specs, options, photo, folder, opset=13):
    Image.fromarray(photo).save(folder / "photo.png")
    expected = next(iter(Source(folder / "photo.png", specs, options))).inputs
    base = onnx.ModelProto(ir_version=8, opset_import=[onnx.helper.make_opsetid("", opset)])
    tape = flow.Tape(base, [], "photo")
    image, made = write_photo_input(Context(options), tape, specs)
    del made[FRAME]
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in made.values()]
    session = onnxruntime.InferenceSession(flow.assemble(base, tape.nodes, [image], outputs).SerializeToString())
    assert made.keys() == expected.keys()
    for name, values in zip(made, session.run(None, {"image": photo[None]}), strict=True):
        np.testing.assert_array_equal(values, expected[name], strict=True)


def processor(folder, **config):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return str(folder)


@settings(max_examples=150)
@given(
    SIDES,
    SIDES,
    st.sampled_from(["ViT", "DeiT", "ConvNext", "CLIP", "MobileViT", "Levit", "Detr"]),
    st.integers(4, 70),
    st.integers(4, 70),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([11, 13, 18]),
)
def test_each_processor(tmp_path_factory, height, width, family, size, crop, resample, opset):
    folder = tmp_path_factory.mktemp("processor")
    config = {"size": size, "crop_size": crop, "resample": resample, "max_size": 90}
    options = ReadOptions(preprocessor=processor(folder, image_processor_type=f"{family}ImageProcessor", **config))
    assert_same_feeds([InputSpec("x", FLOAT, SHAPES[0], 0)], options, noise(height, width), folder, opset)


@settings(max_examples=150)
@given(
    SIDES,
    SIDES,
    st.sampled_from(SHAPES),
    st.sampled_from([FLOAT, BYTE, np.dtype(np.float16)]),
    st.sampled_from(
        [
            {},
            {"image_size": (24, 50)},
            {"image_resize": 37, "image_size": (32, 32)},
            {"image_pad": "centre", "image_size": (64, 96)},
            {"image_pad": "centre", "image_size": (96, 96), "image_stride": 32},
            {"image_pad": "top-left", "image_size": (50, 50), "image_fill": 0},
            {"image_pad": "stretch", "image_size": (40, 56)},
        ]
    ),
    st.booleans(),
)
def test_each_flag_and_layout(tmp_path_factory, height, width, shape, dtype, flags, bgr):
    options = ReadOptions(**flags, bgr=bgr, **({} if dtype == BYTE else {"image_mean": (0.4,), "image_std": (0.3,)}))
    assert_same_feeds([InputSpec("x", dtype, shape, 0)], options, noise(height, width), tmp_path_factory.mktemp("a"))


def test_the_inputs_that_describe_the_image_are_filled(tmp_path):
    specs = [
        InputSpec("x", FLOAT, SHAPES[0], 0),
        InputSpec("pixel_mask", np.dtype(np.int64), ("n", "h", "w"), 0),
        InputSpec("orig_target_sizes", np.dtype(np.int64), ("n", 2), 0),
        InputSpec("scale_factor", FLOAT, ("n", 2), 0),
    ]
    assert_same_feeds(specs, ReadOptions(image_size=(20, 30), image_scale=1), noise(50, 40), tmp_path)


def pooling(name, rows="n"):
    body = f"d = Dropout({name}) c = Conv(d, k) image2 = Flatten(c) logits = Identity(image2)"
    body = body.replace("image2", "flat" if name == "image" else "image")
    return model(f"g (float[{rows},3,8,8] {name}) => (float[{rows},4] logits) {{ {body} }}", 13, k=normal(4, 3, 8, 8))


@pytest.mark.parametrize("source", [pooling("image"), pooling("x"), pooling("x", 1)])
def test_a_calibrated_export_answers_as_the_command_does(source, tmp_path):
    photos = [noise(20 + at % 7, 31 - at % 5, at) for at in range(120)]
    for at, photo in enumerate(photos):
        Image.fromarray(photo).save(tmp_path / f"{at}.png")
    steps = {"image_resize": 9, "image_mean": (0.5,), "image_std": (0.25,), "class_names": list("abcd")}
    labels = [row["logits.prediction"] for row in onnxdrop.infer(source, tmp_path, **steps).rows]
    calibration = onnxdrop.calibrate(source, tmp_path, labels, cover="rows", **steps)
    exported = calibration.mc_export(source, with_preprocessing=True, portable=True).model
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    assert [(each.name, each.type) for each in session.get_inputs()] == [("image", "tensor(uint8)")]
    for photo, row in zip(photos[:9], onnxdrop.infer(source, tmp_path, calibration=calibration).rows, strict=False):
        probs, label = session.run(["logits.probs", "logits.label"], {"image": photo[None]})
        np.testing.assert_allclose(probs[0], row["logits.probs"], atol=1e-4)
        assert label[0] == row["logits.label"]
    with pytest.raises(InputError, match="the calibration was made with --image-resize 9"):
        calibration.mc_export(source, with_preprocessing=True, image_resize=12)


@pytest.mark.parametrize(
    ("config", "message"),
    [(None, "nothing says how"), ({"size": 8, "resample": 0}, "filter 0"), ({"size": 9}, "makes a photo")],
)
def test_steps_that_cannot_be_served_are_refused(config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        onnxdrop.mc_export(pooling("x"), with_preprocessing=True, preprocessor=config and processor(tmp_path, **config))


@pytest.mark.parametrize(
    ("repository", "file"), [(published.TIMM, published.timm_resnet), (real_models.VIT, real_models.vit)]
)
def test_a_published_model_is_served_as_the_command_runs_it(repository, file, tmp_path, capfd):
    folder = published.publish(tmp_path / "model", repository, file())
    with Image.open(Path(sklearn.datasets.__file__).parent / "images" / "china.jpg") as photo:
        photos = [photo.copy(), photo.crop((300, 0, 500, 427)).resize((900, 2000))]
    for at, photo in enumerate(photos):
        photo.save(tmp_path / f"{at}.png")
    options = {"sites": "head", "rate": 0.3, "row_keys": "content"}
    rows = onnxdrop.infer(folder, [tmp_path / "0.png", tmp_path / "1.png"], **options).rows
    result = onnxdrop.mc_export(folder, portable=True, with_preprocessing=True, **options)
    result.save(tmp_path / "mc.onnx")
    capfd.readouterr()
    session = onnxruntime.InferenceSession(tmp_path / "mc.onnx")
    assert capfd.readouterr().err == ""
    names = [f"{next(iter(result.report.tasks))}.{field}" for field in ("probs", "label")]
    for photo, row in zip(photos, rows, strict=True):
        probs, label = session.run(names, {"image": np.asarray(photo)[None]})
        np.testing.assert_allclose(probs[0], row[names[0]], atol=1e-4)
        assert label[0] == row[names[1]]
