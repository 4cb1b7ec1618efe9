"""Which device runs a model. onnxruntime falls back to the CPU in silence, so CUDA is tried before it is trusted."""

import contextlib
import ctypes
import functools
import io
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import onnxruntime

from onnxdrop.errors import SetupError
from onnxdrop.runtime import library

CPU: Final = "CPUExecutionProvider"
CUDA: Final = "CUDAExecutionProvider"
# By default float32 products are rounded to TF32, and cuDNN times its algorithms again for each new batch size. Either
# would make results depend on how the rows were batched.
_CUDA_OPTIONS: Final = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}


@dataclass(frozen=True)
class Device:
    name: str
    """Either "cpu" or "cuda"."""
    notice: str | None = None
    """What "auto" chose, and why."""

    @property
    def providers(self) -> list[str | tuple[str, dict[str, str]]]:
        """For `InferenceSession`. On CUDA the CPU still runs the nodes that have no CUDA kernel, such as shapes."""
        return [(CUDA, dict(_CUDA_OPTIONS)), CPU] if self.name == "cuda" else [CPU]


def resolve_device(device: str) -> Device:
    """Turn "cpu", "cuda" or "auto" into a device that works."""
    library.check_device(device)
    if device == "cpu":
        return Device("cpu")
    if device == "cuda":
        require_cuda_provider()
        return Device("cuda")
    problem = cuda_problem()
    return Device("cpu", f"running on the CPU: {problem}") if problem else Device("cuda", "running on CUDA.")


def require_cuda_provider(active: Sequence[str] = (CUDA,)) -> None:
    """Raise unless CUDA works, and is among the providers that a session came up with."""
    if problem := cuda_problem():
        raise SetupError(f"cannot run on CUDA: {problem}")
    if CUDA not in active:
        raise SetupError("cannot run on CUDA: onnxruntime dropped the provider. Check the provider's options.")


@functools.cache
def cuda_problem() -> str | None:
    """Why CUDA cannot be used and what would cure it, or None when it can."""
    return _driver_problem() or _package_problem() or _provider_problem()


def _driver_problem() -> str | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed. Install one on a machine with an NVIDIA GPU, or use the CPU."
    if status := driver.cuInit(0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        cause = name.value.decode() if name.value else f"error {status}"
        return f"the NVIDIA driver finds no usable GPU ({cause}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    return None


def _package_problem() -> str | None:
    if CUDA not in onnxruntime.get_available_providers():
        return (
            "this onnxruntime has no CUDA provider. "
            "Run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`."
        )
    try:
        library.get_library_path("cuda")
    except SetupError as error:
        return str(error)
    return None


def _provider_problem() -> str | None:
    """Run one operator on the GPU, with the runtime's own fallbacks turned into errors."""
    from onnx import TensorProto, helper

    from onnxdrop import ops

    # The CUDA packages of pip are outside the loader's path.
    if hasattr(onnxruntime, "preload_dlls"):
        with contextlib.redirect_stdout(io.StringIO()):
            onnxruntime.preload_dlls()
    output = helper.make_tensor_value_info("seed", TensorProto.INT64, [])
    graph = helper.make_graph([ops.seed("seed")], "probe", [], [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18), ops.opset_import()], ir_version=8)
    options = onnxruntime.SessionOptions()
    try:
        library.register(options, "cuda")
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, [CUDA], enable_fallback=False)
        if CUDA not in session.get_providers():
            return (
                "onnxruntime cannot load the CUDA and cuDNN libraries that it needs. Install onnxdrop's extra [cuda]."
            )
        session.disable_fallback()
        session.run(None, {})
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        return f"onnxruntime's CUDA provider failed: {str(error).strip()}"
    return None
