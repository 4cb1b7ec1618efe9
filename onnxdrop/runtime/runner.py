"""A session for the library's own use: quiet, with onnxdrop's errors, and polite to the session that runs after it."""

import contextlib
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto, helper

from onnxdrop import model_io
from onnxdrop.errors import ModelError, OnnxdropError, RunError, SetupError
from onnxdrop.runtime import placement
from onnxdrop.runtime.providers import Device, is_out_of_memory
from onnxdrop.runtime.resident import Bound
from onnxdrop.runtime.session import InferenceSession

_FATAL_ONLY = 4
# The error code, and places in onnxruntime's source with the signatures that follow them.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ (?:[^()\n]*\([^()\n]*\)(?: const)? )?")


class Runner:
    """Runs one graph. It can be called from several threads at once."""

    def __init__(self, model: model_io.Model, device: Device, threads: int | None) -> None:
        model = placement.with_named_nodes(model) if device.name == "cuda" else model
        made: dict[str, NDArray[Any]] = {}
        data, folder = model.for_runtime(made if device.name == "cpu" else None)
        if threads and threads > (os.cpu_count() or 1):
            _try_threads(threads)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Left to itself, onnxruntime puts a thread on every core, even on those that this process may not use.
        options.intra_op_num_threads = threads or (cores() if cores() != os.cpu_count() else 0)
        # Threads that spin after a run would take the cores from the next session, and from NumPy.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # A pattern is one block for each shape, on top of the arena's own, and shapes vary here.
        options.enable_mem_pattern = False
        options.add_session_config_entry(placement.RECORD, str(int(device.name == "cuda")))
        # The session may go on reading these.
        self._made = [onnxruntime.OrtValue.ortvalue_from_numpy(values) for values in made.values()]
        if made:
            options.add_external_initializers(list(made), self._made)
        if folder is not None:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        try:
            self._session = InferenceSession(data, options, device.providers, enable_fallback=False)
        except OnnxdropError:
            raise
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            if is_out_of_memory(error):
                raise _failure(error) from error
            raise ModelError(
                f"onnxruntime {onnxruntime.__version__} cannot load the model: {_plain(error)} "
                "Check that the original runs in it, or export the model again."
            ) from error
        self._device = device
        self.on_cpu = placement.left_on_cpu(self._session, model.proto.graph)
        self.inputs = [value.name for value in self._session.get_inputs()]
        self.outputs = [value.name for value in self._session.get_outputs()]

    def output_types(self) -> dict[str, TypeProto]:
        """As the runtime infers them. It does not tell a scalar from an unknown rank, so neither has a shape."""
        return {value.name: _parse(value.type, value.shape or None) for value in self._session.get_outputs()}

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] = ()) -> dict[str, Any]:
        """`feeds` may hold more than the graph reads. By default, every output."""
        outputs = outputs or self.outputs
        try:
            values = self._session.run(outputs, {name: feeds[name] for name in self.inputs})
        except Exception as error:
            raise _failure(error) from error
        return dict(zip(outputs, values, strict=True))

    def run_into(self, feeds: Mapping[str, Any], outputs: Mapping[str, NDArray[Any]]) -> None:
        """On the CPU, with contiguous arrays of numbers. The outputs have their shapes, and may be inputs too."""
        with plain_errors():
            binding = self._session.io_binding()
            for name in self.inputs:
                binding.bind_cpu_input(name, feeds[name])
            for name, values in outputs.items():
                binding.bind_output(name, "cpu", 0, values.dtype, values.shape, values.ctypes.data)
            self._session.run_with_iobinding(binding)

    def bind(
        self,
        feeds: Mapping[str, Any],
        outputs: Mapping[str, Any],
        on_host: Collection[str] = (),
        constant: Collection[str] = (),
    ) -> Bound:
        """Its errors are onnxruntime's: use it within `plain_errors`."""
        inputs = {name: feeds[name] for name in self.inputs}
        return Bound(self._session, self._device, inputs, outputs, on_host, constant)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except OnnxdropError:
        raise
    except Exception as error:
        raise _failure(error) from error


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _try_threads(count: int) -> None:
    """onnxruntime hangs when the system refuses it a thread."""
    finished, started = threading.Event(), []
    try:
        for _ in range(count):
            thread = threading.Thread(target=finished.wait)
            thread.start()
            started.append(thread)
    except (RuntimeError, MemoryError):
        refused = True
    else:
        refused = False
    finally:
        finished.set()
        for thread in started:
            thread.join()
    if refused:
        raise SetupError(
            f"cannot start {count} threads: the limits on memory or processes allow {len(started)} more. "
            f"Lower --threads; this machine has {os.cpu_count()} cores."
        )


def _failure(error: Exception) -> Exception:
    if is_out_of_memory(error):
        return MemoryError(_plain(error))
    return RunError(f"the model fails on this input: {_plain(error)} Check the input's shapes and values.")


def _plain(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split()).rstrip(".") + "."


def _parse(text: str, shape: list[int | str | None] | None) -> TypeProto:
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), shape)
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), _parse(value, None))
    wrap = helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto
    return wrap(_parse(inner, None))
