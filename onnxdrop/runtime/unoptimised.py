"""Sessions for checking a model, which by default run it node for node, as it is written."""

from pathlib import Path
from typing import Any

import onnxruntime

from onnxdrop.runtime import library
from onnxdrop.runtime.providers import CPU
from onnxdrop.runtime.telemetry import turn_off_telemetry

_FATAL = 4


def unoptimised_session(data: bytes, folder: Path | None, *, custom: bool) -> Any:
    return quiet_session(data, folder, custom=custom, optimised=False)


def quiet_session(data: bytes, folder: Path | None, *, custom: bool, optimised: bool) -> Any:
    """A silent CPU session. `folder` holds the external data, and `custom` registers the library."""
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    if custom:
        library.register(options)
    turn_off_telemetry()
    return onnxruntime.InferenceSession(data, options, [CPU], enable_fallback=False)


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
