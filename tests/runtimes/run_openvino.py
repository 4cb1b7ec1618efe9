"""Run the models that cases.py wrote in OpenVINO, and compare the results. It needs nothing of onnxdrop.

Usage: python run_openvino.py FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
import openvino


def decoded(stored):
    return np.frombuffer(bytes.fromhex(stored["hex"]), stored["type"]).reshape(stored["dims"]).copy()


def check(folder, name, inputs, outputs, tolerance):
    model = openvino.Core().compile_model(folder / f"{name}.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    results, again = (model({key: decoded(value) for key, value in inputs.items()}) for _ in range(2))
    for key, stored in outputs.items():
        if tolerance is None:
            assert np.isfinite(results[key]).all(), f"{name}: {key} is not finite"
            assert (results[key] != again[key]).any(), f"{name}: {key} is the same on two runs"
        elif "texts" in stored:
            assert results[key].ravel().tolist() == stored["texts"], f"{name}: {key}"
        else:
            found, wanted = results[key].astype(float), decoded(stored).astype(float)
            np.testing.assert_allclose(found, wanted, atol=tolerance + 1e-6, rtol=1e-3, err_msg=f"{name}: {key}")
    print(f"{name}: passed on OpenVINO {openvino.__version__}")


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1], "cases.json").read_text())
    assert cases
    for case in cases:
        check(Path(sys.argv[1]), **case)
