"""The bytes that a model was loaded from, and the large tensors that stay in them."""

import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxdrop.errors import ModelError
from onnxdrop.model_io import external
from onnxdrop.model_io.wire import Piece, split_tensor

# The location of a placeholder starts with this. onnx's checker looks for no file when a location starts with "#".
HELD: Final = "#onnxdrop/"
# Smaller tensors stay in the proto, where shape inference can read them.
HELD_FROM_BYTES: Final = 1 << 14
# A smaller file is read at once, and may then change or go away.
_MAPPED_FROM_BYTES: Final = 1 << 24


@dataclass(frozen=True)
class _Held:
    buffer: int
    start: int
    end: int
    had_data_location: bool


class Store:
    """Holds the raw data of the tensors that a model's proto has only placeholders for."""

    def __init__(self) -> None:
        self._buffers: list[bytes | mmap.mmap | NDArray[Any]] = []
        self._held: list[_Held] = []
        self._mapped: tuple[Path, int, tuple[int, int]] | None = None
        # It closes the file's descriptor.
        self._parent: Store | None = None

    def branch(self) -> "Store":
        """One that holds the same, and whose further tensors are freed with it."""
        branch = Store()
        branch._buffers, branch._held = list(self._buffers), list(self._held)
        branch._mapped, branch._parent = self._mapped, self
        return branch

    def open(self, path: Path) -> memoryview:
        """Take in a model's file, as the first buffer."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size < _MAPPED_FROM_BYTES:
                self._buffers.append(file.read())
            else:
                self._buffers.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, descriptor)
                self._mapped = Path(os.path.realpath(path)), descriptor, (status.st_size, status.st_mtime_ns)
        return self.file()

    def file(self) -> memoryview:
        return self._view(0)

    def hold_from_file(self, low: int, high: int) -> list[Piece]:
        """A placeholder for the tensor that lies between two offsets of the file, if it can have one."""
        data = self.file()
        if parts := split_tensor(data, low, high):
            header, start, end = parts
            tensor = TensorProto.FromString(header)
            if end - start >= HELD_FROM_BYTES and _is_plain(tensor):
                self._replace(tensor, 0, start, end)
                return [tensor.SerializeToString()]
        return [data[low:high]]

    def hold(self, tensor: TensorProto) -> None:
        """Turn `tensor` into a placeholder, if it is large."""
        if _is_plain(tensor) and len(data := tensor.raw_data) >= HELD_FROM_BYTES:
            self._buffers.append(data)
            tensor.ClearField("raw_data")
            self._replace(tensor, len(self._buffers) - 1, 0, len(data))

    def tensor_of(self, values: NDArray[Any], name: str) -> TensorProto:
        """A new tensor of numbers. A large one is a placeholder, and `values` must then stay as it is."""
        if values.nbytes < HELD_FROM_BYTES:
            return numpy_helper.from_array(values, name)
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(values.dtype), dims=values.shape)
        self._buffers.append(np.ascontiguousarray(values))
        self._replace(tensor, len(self._buffers) - 1, 0, values.nbytes)
        return tensor

    def array_of(self, tensor: TensorProto) -> NDArray[Any] | None:
        """What `tensor_of` was given, if it made this placeholder."""
        buffer = self._buffers[held.buffer] if (held := self._find(tensor)) else None
        return buffer if isinstance(buffer, np.ndarray) else None

    def __len__(self) -> int:
        return len(self._held)

    def holds(self, tensor: TensorProto) -> bool:
        return self._find(tensor) is not None

    def take(self, tensor: TensorProto) -> memoryview:
        """Turn a placeholder back into the tensor that it stands for, less the raw data, which is returned."""
        held = self._find(tensor)
        assert held is not None
        tensor.ClearField("external_data")
        tensor.data_location = TensorProto.DEFAULT
        if not held.had_data_location:
            tensor.ClearField("data_location")
        return self._view(held.buffer)[held.start : held.end]

    def mapped_path(self) -> Path | None:
        """The file that holds the data, while it is still under that name."""
        if self._mapped is None:
            return None
        path, descriptor, _ = self._mapped
        self.file()
        return path if path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor)) else None

    def point_into_file(self, tensor: TensorProto, name: str) -> None:
        """Turn a placeholder into ordinary external data, in the model's own file."""
        if (held := self._find(tensor)) and held.buffer == 0:
            external.point(tensor, location=name, offset=held.start, length=held.end - held.start)

    def __getstate__(self) -> dict[str, Any]:
        buffers = [bytes(self.file()) if isinstance(each, mmap.mmap) else each for each in self._buffers]
        return {"_buffers": buffers, "_held": self._held, "_mapped": None, "_parent": None}

    def _replace(self, tensor: TensorProto, buffer: int, start: int, end: int) -> None:
        self._held.append(_Held(buffer, start, end, tensor.HasField("data_location")))
        external.point(tensor, location=f"{HELD}{len(self._held) - 1}")

    def _find(self, tensor: TensorProto) -> _Held | None:
        name = external.location(tensor)
        if not isinstance(name, str) or not name.startswith(HELD):
            return None
        index = name.removeprefix(HELD)
        return self._held[int(index)] if index.isdecimal() and int(index) < len(self._held) else None

    def _view(self, buffer: int) -> memoryview:
        if self._mapped is not None:
            path, descriptor, signature = self._mapped
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns) != signature:
                raise ModelError(f"{path} has been overwritten since it was loaded. Load it again.")
        data = self._buffers[buffer]
        return data.data.cast("B") if isinstance(data, np.ndarray) else memoryview(data)


def _is_plain(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.DEFAULT and not tensor.external_data
