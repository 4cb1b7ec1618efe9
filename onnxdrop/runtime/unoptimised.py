"""Running a model node for node, as it is written."""

from pathlib import Path
from typing import Any

import onnxruntime

from onnxdrop.runtime import library
from onnxdrop.runtime.providers import CPU

_FATAL = 4


def unoptimised_session(data: bytes, folder: Path | None, *, custom: bool) -> Any:
    """A silent CPU session with no graph optimisation. `folder` holds the external data."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL
    if folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    if custom:
        library.register(options)
    return onnxruntime.InferenceSession(data, options, [CPU], enable_fallback=False)
