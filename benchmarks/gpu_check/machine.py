"""The head of the report: the card, the driver and the versions."""

import importlib.metadata
import platform
import subprocess

_PACKAGES = ("onnxdrop", "onnxruntime", "onnxruntime-gpu", "onnx", "numpy", "torch", "transformers")
_NVIDIA = ("nvidia-cuda-runtime", "nvidia-cublas", "nvidia-cudnn")


def describe() -> str:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader"]
    try:
        cards = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        cards = ["unknown, as nvidia-smi does not run"]
    installed = {each.name or "": each.version for each in importlib.metadata.distributions()}
    versions = [
        f"{name} {installed[name]}" for name in sorted(installed) if name in _PACKAGES or name.startswith(_NVIDIA)
    ]
    lines = [f"Card, compute capability, memory and driver: {card}" for card in cards]
    lines += [f"Python {platform.python_version()} on {platform.platform()}", ", ".join(versions)]
    return "# onnxdrop gpu-check\n\n" + "".join(f"- {line}\n" for line in lines)
