"""Write portable models, their inputs, and what the native kernels give, for run.mjs to check in onnxruntime-web.

Usage: python -m tests.web.cases FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
from onnx import TensorProto

import onnxdrop
from tests.passes.portable.test_functions import KEYS, LAYOUTS, every_operator, values, window_model

MODELS = Path(__file__).parents[2] / "models"


def cases():
    """Each is a name, a model, its inputs, and the tolerance; None for a model that draws its own seed."""
    for index, (attributes, _) in enumerate(LAYOUTS):
        element = TensorProto.FLOAT16 if index == 1 else TensorProto.FLOAT
        x = np.round(values((2, 4, 3, 10), np.float64) * 64) / 64
        feeds = {"wide": x, "ratio": np.array(0.3, np.float32), "keys": KEYS, "active": np.array(True)}
        yield f"operators-{index}", every_operator(element, **attributes), feeds, 0
    starts = {"a": np.array([5, 0]), "c": np.array([1, 3])}
    yield "window", window_model(), {"x": values((2, 4)), "w": values((6, 9)), "b": values(6), **starts}, 1e-5

    digits = MODELS / "digits.onnx"
    keyed = onnxdrop.enable(digits, inputs=["keys"], portable=True).model
    rows = {keyed.graph.input[0].name: np.loadtxt(MODELS / "digits.csv", np.float32, delimiter=",", max_rows=2)}
    yield "digits-keyed", keyed, {**rows, "onnxdrop.keys": KEYS}, 1e-4
    yield "digits-fresh", onnxdrop.enable(digits, portable=True).model, rows, None
    yield "statistics", onnxdrop.mc_export(digits, seed=5, portable=True).model, rows, 1e-3

    # 37 samples do not fold into one batch, so they need the Loop. The seed is made required as docs/portable.md says.
    looped = onnxdrop.mc_export(digits, samples=37, portable=True).model
    looped.graph.initializer.remove(next(each for each in looped.graph.initializer if each.name == "onnxdrop.seed"))
    yield "statistics-seeded", looped, {**rows, "onnxdrop.seed": np.array(-7)}, 1e-3


def encoded(array):
    return {"type": array.dtype.name, "dims": array.shape, "hex": array.tobytes().hex()}


def write(folder):
    listed = []
    for name, model, feeds, tolerance in cases():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
        results = onnxdrop.InferenceSession(model.SerializeToString()).run(None, feeds)
        inputs = {key: encoded(value) for key, value in feeds.items()}
        outputs = {each.name: encoded(value) for each, value in zip(model.graph.output, results, strict=True)}
        listed.append({"name": name, "inputs": inputs, "outputs": outputs, "tolerance": tolerance})
    (folder / "cases.json").write_text(json.dumps(listed))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
