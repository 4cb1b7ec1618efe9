"""Strip, train and sample dropout in ONNX models.

The names in `__all__` are the public surface. They load on first use, so that `import onnxdrop` stays cheap.
"""

import importlib
import os
from typing import Any

from onnxdrop.errors import OnnxdropError

# From 1.29 on, onnxruntime tells its makers about each model that it loads. It reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Calibration": "onnxdrop.predict.calibration",
    "Estimate": "onnxdrop.tasks.common.estimate",
    "Evaluation": "onnxdrop.evaluation.evaluation",
    "InferenceSession": "onnxdrop.runtime.session",
    "MonteCarlo": "onnxdrop.predict.monte_carlo",
    "calibrate": "onnxdrop.calibration.calibrate",
    "drift": "onnxdrop.evaluation.drift",
    "enable": "onnxdrop.passes.enable",
    "evaluate": "onnxdrop.evaluation.evaluate",
    "get_library_path": "onnxdrop.runtime.library",
    "infer": "onnxdrop.predict.infer",
    "mc_export": "onnxdrop.predict.exporting",
    "select": "onnxdrop.predict.select",
    "strip": "onnxdrop.passes.strip",
}

__all__ = ["OnnxdropError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    if name == "__version__":
        return globals().setdefault(name, importlib.import_module("importlib.metadata").version("onnxdrop"))
    if name in ("data", "ops", "ray", "torch"):
        return importlib.import_module(f"onnxdrop.{name}")
    raise AttributeError(f"module 'onnxdrop' has no attribute {name!r}")
