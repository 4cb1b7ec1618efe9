"""Tensors that stay in a device's memory, and runs on lasting bindings, which a GPU can replay as a graph."""

import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, TypeVar

import numpy as np
import onnxruntime
from onnx import helper

from onnxdrop.errors import SetupError
from onnxdrop.runtime.providers import Device
from onnxdrop.signature import Array

_NO_GRAPH: Final = -1
_GRAPH_IDS: Final = itertools.count()
# DLPack's numbers for kinds of device.
_DLPACK: Final = {"cpu": 1, "cuda": 2, "pinned": 3}
_THREAD: Final = "onnxdrop-gpu"

_T = TypeVar("_T")


def on_device(device: Device, work: Callable[[], _T]) -> _T:
    """Do a GPU's work on the process's one thread for that.

    onnxruntime keeps captured graphs by thread, so another would capture again, which runs a step three times. And
    any thread's use of the GPU breaks a capture that is under way.
    """
    if device.name == "cpu" or threading.current_thread().name.startswith(_THREAD):
        return work()
    return _thread(os.getpid()).submit(work).result()


@functools.cache
def _thread(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, _THREAD)


class Resident:
    """A tensor on a device. Anything that NumPy does with it brings a copy down."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.shape = tuple(value.shape())
        self.ndim, self.dtype = len(self.shape), helper.tensor_dtype_to_np_dtype(value.element_type())
        self.nbytes: int = math.prod(self.shape) * self.dtype.itemsize

    @classmethod
    def empty(cls, device: Device, like: "Resident | Array") -> "Resident":
        """Outside every session's arena, where a replayed graph keeps its scratch memory."""
        dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
        return cls(onnxruntime.OrtValue.ortvalue_from_shape_and_type(like.shape, dtype, *device.memory))

    @classmethod
    def of(cls, device: Device, values: "Resident | Array") -> "Resident":
        return values if isinstance(values, Resident) else cls.empty(device, values).write(values)

    def write(self, values: Array) -> "Resident":
        if values.size:
            self.value.update_inplace(np.asarray(values, self.dtype, order="C"))
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value.numpy(), dtype)

    def take(self, indices: Array, axis: int) -> Array:
        return np.asarray(self).take(indices, axis)


def adopt(values: Any, device: Device) -> Any:
    """Another framework's array, through DLPack: with no copy if it is on `device`. Others are returned as they are."""
    if isinstance(values, np.ndarray) or not hasattr(values, "__dlpack_device__"):
        return values
    kind, index = values.__dlpack_device__()
    here = device.name == "cuda" and (kind, index) == (_DLPACK[device.memory[0]], device.memory[1])
    if kind in (_DLPACK["cpu"], _DLPACK["pinned"]) and not here:
        return values if hasattr(values, "__array__") else np.from_dlpack(values)
    if not hasattr(onnxruntime.capi._pybind_state.OrtValue, "from_dlpack"):
        raise SetupError(f"onnxruntime {onnxruntime.__version__} has no DLPack. Upgrade it, or give NumPy arrays.")
    # Stream 1, CUDA's default, has the producer order its pending work before that stream's.
    capsule = values.__dlpack__(stream=None if kind == _DLPACK["cpu"] else 1)
    try:
        tensor = Resident(onnxruntime.OrtValue(onnxruntime.capi._pybind_state.OrtValue.from_dlpack(capsule)))
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise BufferError("onnxruntime takes only contiguous DLPack arrays, of the types that it has") from error
    return tensor if here else np.asarray(tensor)


class Bound:
    """A session with its inputs and outputs in place. An output that is given None is allocated by the first run.

    Such an output lies in the session's arena, and so does the copy of an input that is an array. Any replay of that
    session may write over them. The inputs that are `constant` are never written.
    """

    def __init__(
        self,
        session: Any,
        device: Device,
        inputs: Mapping[str, Resident | Array],
        outputs: Mapping[str, Resident | None],
        on_host: Collection[str],
        constant: Collection[str],
    ) -> None:
        self._session, self._binding, self._graph = session, session.io_binding(), next(_GRAPH_IDS)
        self._kept, self._names, self._on_host = (inputs, outputs), list(outputs), on_host
        self._changing = {n: value for n, value in inputs.items() if isinstance(value, Resident) and n not in constant}
        for name, value in inputs.items():
            if isinstance(value, Resident):
                self._binding.bind_ortvalue_input(name, value.value)
            else:
                self._binding.bind_cpu_input(name, value)
        for name, buffer in outputs.items():
            if buffer is not None:
                self._binding.bind_ortvalue_output(name, buffer.value)
            else:
                self._binding.bind_output(name, *(("cpu", 0) if name in on_host else device.memory))

    def run(self, replay: bool = False) -> None:
        """The first run with `replay` executes the graph three times, and captures the last."""
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(self._graph if replay else _NO_GRAPH))
        # Binding copies a tensor that a node on the host reads, so that copy would miss what was written since.
        for name, value in self._changing.items() if not replay else ():
            self._binding.bind_ortvalue_input(name, value.value)
        # Each session has a stream of its own.
        self._binding.synchronize_inputs()
        self._session.run_with_iobinding(self._binding, options)
        self._binding.synchronize_outputs()

    def results(self) -> dict[str, Any]:
        values = zip(self._names, map(Resident, self._binding.get_outputs()), strict=True)
        return {name: np.asarray(value) if name in self._on_host else value for name, value in values}
