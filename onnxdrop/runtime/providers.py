"""Which device runs a model. onnxruntime falls back to the CPU in silence, so CUDA is tried before it is trusted."""

import contextlib
import ctypes
import functools
import io
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import onnxruntime

from onnxdrop.errors import OptionError, SetupError
from onnxdrop.runtime import library
from onnxdrop.runtime.telemetry import turn_off_telemetry

CPU: Final = "CPUExecutionProvider"
CUDA: Final = "CUDAExecutionProvider"
EXACT, INT8, TF32, FLOAT16, FAST = ("exact", "int8", "tf32", "float16", "fast")
# What each device computes in. The last is its fastest.
_OFFERED: Final = {"cpu": (EXACT, FLOAT16, INT8), "cuda": (EXACT, TF32, FLOAT16)}
_REPLAYS_FROM: Final = (1, 31, 1)
# As the arena, CUDA, and cuBLAS or cuDNN say it.
_NO_MEMORY: Final = re.compile("Failed to allocate memory|is smaller than requested bytes|out of memory|ALLOC_FAILED")
_WARNINGS, _ERRORS = 2, 3
_CUDNN: Final = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
_NO_LIBRARIES: Final = "onnxruntime cannot load the {} that it needs. Install onnxdrop's extra [cuda]."


@dataclass(frozen=True)
class Device:
    name: str
    """Either "cpu" or "cuda"."""
    notice: str | None = None
    """What "auto" chose, and why."""
    index: int | None = None
    """The GPU's number, if one was asked for."""
    precision: str = EXACT
    replay: bool = False
    """Sessions may capture their runs as CUDA graphs."""

    def __str__(self) -> str:
        return self.name if self.index is None else f"{self.name}:{self.index}"

    @property
    def memory(self) -> tuple[str, int]:
        """Where its tensors lie, as onnxruntime names it."""
        return self.name, self.index or 0

    def free_bytes(self) -> int:
        """On a GPU."""
        driver, handle, context = _driver(), ctypes.c_int(), ctypes.c_void_p()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(handle), self.index or 0)
        # onnxruntime's own context, which outlives this call.
        if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle) or driver.cuCtxPushCurrent_v2(context):
            raise SetupError(f"cannot open GPU {self.index or 0}. Check nvidia-smi.")
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
        driver.cuDevicePrimaryCtxRelease_v2(handle)
        return free.value

    @property
    def providers(self) -> list[str | tuple[str, dict[str, str]]]:
        """For `InferenceSession`. On CUDA the CPU still runs the nodes that have no CUDA kernel, such as shapes."""
        options = {
            # By default float32 products are rounded to TF32, and cuDNN times its algorithms again for each batch size.
            # Either would make results depend on how the rows were batched.
            "use_tf32": str(int(self.precision != EXACT)),
            "cudnn_conv_algo_search": "HEURISTIC",
            "enable_cuda_graph": str(int(self.replay)),
        }
        return [cuda_provider(self.index or 0, **options), CPU] if self.name == "cuda" else [CPU]


def cuda_provider(index: int, **options: str) -> tuple[str, dict[str, str]]:
    return CUDA, options | ({"device_id": str(index)} if index else {})


@contextlib.contextmanager
def without_warnings(providers: Sequence[Any]) -> Iterator[None]:
    """From 1.26, a session that is given a `device_id` warns that its provider was not found, and then finds it."""
    is_noisy = any(isinstance(each, tuple) and "device_id" in each[1] for each in providers)
    if is_noisy:
        onnxruntime.set_default_logger_severity(_ERRORS)
    try:
        yield
    finally:
        if is_noisy:
            onnxruntime.set_default_logger_severity(_WARNINGS)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def replay_problem() -> str | None:
    """Earlier providers keep scratch of their own, for Gemm's bias and for Concat, which they free or reuse."""
    if tuple(map(int, re.findall(r"\d+", onnxruntime.__version__)[:3])) < _REPLAYS_FROM:
        return f"that is safe only from onnxruntime {'.'.join(map(str, _REPLAYS_FROM))}"
    return None


def resolve_device(device: str, precision: str = EXACT) -> Device:
    """Turn "cpu", "cuda", "cuda:N" or "auto" into a device that works, and that computes in `precision`."""
    library.check_device(device)
    name, _, number = device.partition(":")
    found = Device(name, index=int(number) if number else None)
    if name == "cuda" and not _has_workers():
        require_cuda_provider(index=found.index or 0)
    elif name == "auto":
        problem = cuda_problem(0)
        found = Device("cpu", f"running on the CPU: {problem}") if problem else Device("cuda", "running on CUDA.")
    offered = _OFFERED[found.name]
    if precision not in (*offered, FAST):
        raise OptionError(
            f"precision must be one of {', '.join(offered)} or {FAST} on the device {found}, but is {precision!r}."
        )
    return replace(found, precision=offered[-1] if precision == FAST else precision)


def _has_workers() -> bool:
    """The GPUs of a Ray cluster may all be on other machines. Each session checks for itself anyway."""
    return bool(getattr(sys.modules.get("ray"), "is_initialized", bool)())


def require_cuda_provider(active: Sequence[str] = (CUDA,), index: int = 0) -> None:
    """Raise unless CUDA works, and is among the providers that a session came up with."""
    if problem := cuda_problem(index):
        raise SetupError(f"cannot run on CUDA: {problem}")
    if CUDA not in active:
        raise SetupError("cannot run on CUDA: onnxruntime dropped the provider. Check the provider's options.")


@functools.cache
def cuda_problem(index: int = 0) -> str | None:
    """Why CUDA cannot be used and what would cure it, or None when it can."""
    return _driver_problem(index) or _package_problem() or _provider_problem(index)


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _driver_problem(index: int) -> str | None:
    try:
        driver = _driver()
    except OSError:
        return "no NVIDIA driver is installed. Install one on a machine with an NVIDIA GPU, or use the CPU."
    if status := driver.cuInit(0):
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        cause = name.value.decode() if name.value else f"error {status}"
        return f"the NVIDIA driver finds no usable GPU ({cause}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    if index and driver.cuDeviceGet(ctypes.byref(ctypes.c_int()), index):
        return f"there is no GPU {index}. They count from 0: check nvidia-smi and CUDA_VISIBLE_DEVICES."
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


def _provider_problem(index: int) -> str | None:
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
        turn_off_telemetry()
        with without_warnings(providers := [cuda_provider(index)]):
            session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
        if CUDA not in session.get_providers():
            return _NO_LIBRARIES.format("CUDA and cuDNN libraries")
        session.disable_fallback()
        session.run(None, {})
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        return f"onnxruntime's CUDA provider failed: {str(error).strip()}"
    try:
        # The provider loads it only at the first operator that needs it.
        ctypes.CDLL(_CUDNN)
    except OSError:
        return _NO_LIBRARIES.format("cuDNN 9")
    return None
