"""Finding the operator library, and registering it with onnxruntime."""

import ctypes
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any, Final

import onnxdrop
from onnxdrop.errors import OptionError, SetupError

DEVICES: Final = ("cpu", "cuda", "auto")
REMEDIES: Final = {
    "cpu": "Reinstall onnxdrop with a C++ compiler on PATH.",
    "cuda": (
        "Reinstall onnxdrop from source with ONNXDROP_CUDA=ON: the build then makes the library, or stops and says "
        "why. On Linux it fetches nvcc if need be, which takes an NVIDIA driver of version 580 or later."
    ),
}


def get_library_path(device: str | None = None) -> str:
    """The file to give to `SessionOptions.register_custom_ops_library`.

    The CUDA library holds the CPU kernels too and loads without a driver, so it is the default where it was built.
    """
    if device not in (None, "cpu", "cuda"):
        raise OptionError(f"device must be 'cpu' or 'cuda', but is {device!r}.")
    path = find_library(device) if device else find_library("cuda") or find_library("cpu")
    if path is None:
        device = device or "cpu"
        raise SetupError(f"this installation has no {device.upper()} operator library. {REMEDIES[device]}")
    return str(path)


def check_device(device: str) -> None:
    if device not in DEVICES and not re.fullmatch("cuda:[0-9]{1,3}", str(device)):
        raise OptionError(
            f"device must be one of {', '.join(DEVICES)}, but is {device!r}. For a GPU by number: cuda:1."
        )


def find_library(device: str) -> Path | None:
    name = f"onnxdrop_{device}.dll" if sys.platform == "win32" else f"libonnxdrop_{device}.so"
    # An editable install has two folders: the sources, and what was built.
    candidates = (Path(folder, "lib", name) for folder in onnxdrop.__path__)
    return next((path for path in candidates if path.is_file()), None)


def instruction_set(path: Path | str) -> str | None:
    """What a library's CPU kernels use. None if ONNXDROP_ISA names a set that this processor lacks."""
    chosen = ctypes.CDLL(str(path)).OnnxdropInstructionSet
    chosen.restype = ctypes.c_char_p
    name: bytes | None = chosen()
    return name.decode() if name else None


@cache
def has_vector_kernels() -> bool:
    try:
        return instruction_set(get_library_path()) != "portable"
    except OSError:
        # Registering the library explains this.
        return False


def register(options: Any, device: str | None = None) -> None:
    """Add the operators to a `SessionOptions`. Doing so again changes nothing."""
    if _holds(options, device or "cpu"):
        return
    path = get_library_path(device)
    try:
        options.register_custom_ops_library(path)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise SetupError(f"onnxruntime cannot load {path}: {error}\nRun `onnxdrop doctor`.") from error


def _holds(options: Any, device: str) -> bool:
    """The library leaves an entry for each device that it registered kernels for."""
    try:
        options.get_session_config_entry(f"onnxdrop.{device}")
    except RuntimeError:
        return False
    return True
