"""Stand-ins for NVIDIA's libraries, on which onnxruntime's real CUDA provider runs with no GPU. See README.md."""

from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent


def libraries_in(folder):
    """Where a build keeps the libraries that suit the onnxruntime of this Python."""
    return folder / f"onnxruntime-{metadata.version('onnxruntime-gpu')}"
