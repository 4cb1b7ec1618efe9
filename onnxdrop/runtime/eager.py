"""Calling the kernels directly, on memory, threads and streams that another framework owns.

This mirrors custom_ops/direct/onnxdrop.h. Tensors are given by address. They are contiguous, and the caller keeps them
alive.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p

from onnxdrop import schema
from onnxdrop.errors import InputError, SetupError
from onnxdrop.runtime.library import get_library_path

_INVALID_ARGUMENT = 1


class Queue(ctypes.Structure):
    """Where the work goes: to a stream of the current GPU, or to a team of threads."""

    _fields_ = (("on_gpu", c_int32), ("stream", c_void_p), ("threads", c_int32), ("run_team", c_void_p))


class DropoutSpec(ctypes.Structure):
    _fields_ = (
        *((name, c_int32) for name in ("dtype", "variant", "active", "gradient")),
        ("ratio", c_float),
        ("parts", c_int64),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("shared_axis_count", c_int64),
        ("shared_axes", POINTER(c_int64)),
    )


class Windows(ctypes.Structure):
    """W is [rows, columns], X is [batch, width], and Y is [batch, height]. The starts are int64."""

    _fields_ = (
        ("dtype", c_int32),
        *((name, c_int64) for name in ("batch", "rows", "columns", "height", "width")),
        ("input_start", c_void_p),
        ("output_start", c_void_p),
    )


class Kernels:
    """One library's functions. Each takes its description, the addresses of its tensors, and a `Queue`."""

    def __init__(self, path: str) -> None:
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise SetupError(f"{path} cannot be loaded: {error}\nRun `onnxdrop doctor`.") from error
        self._library.OnnxdropLastError.restype = ctypes.c_char_p
        self.dropout = self._bind(schema.DROPOUT, DropoutSpec, "x", "keys", "y")
        self.window_sparse = self._bind(schema.WINDOW_SPARSE, Windows, "x", "w", "b", "y")
        self.window_sparse_grad = self._bind(schema.WINDOW_SPARSE_GRAD, Windows, "dy", "w", "dx")
        self.window_sparse_accumulate = self._bind(
            schema.WINDOW_SPARSE_ACCUMULATE, Windows, "x", "dy", "scale", "w", "b"
        )

    def _bind(self, operator: str, description: type[ctypes.Structure], *tensors: str) -> Callable[..., None]:
        function = self._library[f"Onnxdrop{operator}"]
        function.argtypes = (POINTER(description), *(c_void_p for _ in tensors), POINTER(Queue))

        def call(*arguments: object) -> None:
            if status := function(*arguments):
                kind = InputError if status == _INVALID_ARGUMENT else SetupError
                raise kind(f"{operator}: {self._library.OnnxdropLastError().decode()}")

        return call


@functools.cache
def kernels(device: str) -> Kernels:
    """For "cpu" or "cuda"."""
    return Kernels(get_library_path(device))


@functools.lru_cache(maxsize=1024)
def dropout_spec(
    dtype: int,
    shape: tuple[int, ...],
    parts: int,
    ratio: float,
    active: bool,
    variant: str,
    shared_axes: tuple[int, ...],
    gradient: bool,
) -> DropoutSpec:
    """`dtype` is a value of TensorProto.DataType. Kept, since filling one in takes as long as a small kernel."""
    sizes, axes = ((c_int64 * len(values))(*values) for values in (shape, shared_axes))
    number = schema.VARIANTS.index(variant)
    return DropoutSpec(dtype, number, active, gradient, ratio, parts, len(sizes), sizes, len(axes), axes)
