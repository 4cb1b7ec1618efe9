"""A model as a user stored it with version 1 of both domains. Neither it nor its results may ever be edited."""

from pathlib import Path

import numpy as np
import onnx.parser

from tests.native.backends import run_session

SHAPES = {"x": (2, 2, 3), "v": (2, 2), "dy": (2, 3), "w": (4, 3), "b": (4,)}
RESULTS = {
    "seed": [-4608878016248907219],
    "dropped": [2, 4, 0, 8, 0, 12, 14, 0, 18, 0, 0, 24],
    "channels": [0, 0, 0, 0, 0, 0, 0, 0, 0, 10, 11, 12],
    "gradient": [2, 4, 0, 0, 0, 12, 0, 0, 0, 0, 22, 24],
    "mask": [35, 48],
    "applied": [1, 2, 0, 0, 0, 6, 0, 0, 0, 0, 11, 12],
    "y": [9, 19, 29, 34, 56, 78],
    "dv": [36, 42, 111, 126],
    "new_w": [1, 1.5, 2, -2, -4, 4, -0.5, -3.5, 6, 1, -1, 12],
    "new_b": [0.5, -1, -1, 1],
}


def test_every_operator_of_version_1_gives_its_results(backend):
    model = onnx.parser.parse_model(Path(__file__).with_name("version_1.onnxtxt").read_text())
    feeds = {name: np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape) for name, shape in SHAPES.items()}
    results = run_session(backend.session(model), feeds)
    assert {
        output.name: value.ravel().tolist() for output, value in zip(model.graph.output, results, strict=True)
    } == RESULTS
