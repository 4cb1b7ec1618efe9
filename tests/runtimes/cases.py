"""Write portable models, their inputs, and what the native kernels give, for other runtimes to check.

Usage: python -m tests.runtimes.cases FOLDER [--inline]
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto
from onnx.inliner import inline_local_functions

import onnxdrop
from tests.mc.graphs import model as graph_of
from tests.passes.portable.test_functions import KEYS, LAYOUTS, every_operator, values, window_model

MODELS = Path(__file__).parents[2] / "models"
RELEASED = Path(__file__).parents[1] / "released" / "f1d8852"


def cases(inline):
    """Each is a name, a model, its inputs, and the tolerance; None for a model that draws its own seed."""
    # The inlined files are for OpenVINO, whose integers have 32 bits.
    keys = KEYS.astype(np.int32).astype(np.int64) if inline else KEYS
    for index, (attributes, _) in enumerate(LAYOUTS):
        element = TensorProto.FLOAT16 if index == 1 else TensorProto.FLOAT
        x = np.round(values((2, 4, 3, 10), np.float64) * 64) / 64
        feeds = {"wide": x, "ratio": np.array(0.3, np.float32), "keys": keys, "active": np.array(True)}
        model = every_operator(element, x.ndim, **attributes | ({"site": -index} if inline else {}))
        yield f"operators-{index}", model, feeds, 0
    starts = {"a": np.array([5, 0]), "c": np.array([1, 3])}
    yield "window", window_model(), {"x": values((2, 4)), "w": values((6, 9)), "b": values(6), **starts}, 1e-5

    digits, form = MODELS / "digits.onnx", {"portable": True, "inline": inline}
    keyed = onnxdrop.enable(digits, inputs=["keys"], **form).model
    table = np.loadtxt(MODELS / "digits.csv", np.float32, delimiter=",")
    rows = {keyed.graph.input[0].name: table[:2]}
    yield "digits-keyed", keyed, {**rows, "onnxdrop.keys": keys}, 1e-4
    yield "digits-fresh", onnxdrop.enable(digits, **form).model, rows, None
    yield "statistics", onnxdrop.mc_export(digits, seed=5, **form).model, rows, 1e-3
    # So many samples take several turns of the Loop.
    looped = onnxdrop.mc_export(digits, samples=3001, seed_input=True, **form).model
    yield "statistics-seeded", looped, {**rows, "onnxdrop.seed": np.array(-7)}, 1e-3
    for name in ("classifier", "regressor", "one-logit"):
        model, calibration = RELEASED / f"{name}.onnx", RELEASED / "calibrations" / f"{name}.json"
        exported = onnxdrop.Calibration.load(calibration).mc_export(model, **form).model
        yield f"calibrated-{name}", exported, {exported.graph.input[0].name: np.load(RELEASED / "rows.npy")}, 1e-3
    rows = np.float32(np.load(RELEASED / "rows.npy") * [[1e-30], [1e-3], [1], [-1], [300], [0]])
    keyed = onnxdrop.mc_export(RELEASED / "classifier.onnx", row_keys="content", **form).model
    yield "content", keyed, {"x": rows}, 1e-3
    maps = onnxdrop.mc_export(RELEASED / "segmenter.onnx", row_keys="content", **form).model
    yield "maps", maps, {maps.graph.input[0].name: np.load(RELEASED / "images.npy")}, 1e-3
    named = onnxdrop.mc_export(digits, class_names=list("abcdefghié"), **form).model
    yield "labels", named, {"x": table[:5]}, 1e-3
    steps = {"with_preprocessing": True, "image_scale": 1 / 255, "image_size": (20, 20), "samples": 4}
    echo = graph_of("g (float[n,3,h,w] x) => (float[n,3,h,w] y) { y = Dropout(x) }")
    for name, shape, more in (
        ("wide", (2, 50, 90, 3), {"image_resize": 22}),
        ("tall", (1, 90, 25, 3), {}),
        ("padded", (1, 33, 50, 3), {"image_pad": "centre"}),
    ):
        served = onnxdrop.mc_export(echo, **steps, **more, **form).model
        # OpenVINO has no float64, so a few pixels are off by one.
        photos = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        yield f"photos-{name}", served, {"image": photos}, 0.03 if inline else 1e-3


def encoded(array):
    if array.dtype == object:
        return {"type": "string", "dims": array.shape, "texts": array.ravel().tolist()}
    return {"type": array.dtype.name, "dims": array.shape, "hex": array.tobytes().hex()}


def write(folder, inline):
    listed = []
    for name, model, feeds, tolerance in cases(inline):
        model = inline_local_functions(model) if inline else model
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        results = onnxdrop.InferenceSession(model.SerializeToString()).run(None, feeds)
        inputs = {key: encoded(value) for key, value in feeds.items()}
        outputs = {each.name: encoded(value) for each, value in zip(model.graph.output, results, strict=True)}
        listed.append({"name": name, "inputs": inputs, "outputs": outputs, "tolerance": tolerance})
    (folder / "cases.json").write_text(json.dumps(listed))


if __name__ == "__main__":
    write(Path(sys.argv[1]), "--inline" in sys.argv)
