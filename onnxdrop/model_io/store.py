"""The bytes that a model was loaded from, and the large tensors that stay in them."""

import mmap
import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from onnx import TensorProto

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
        self._buffers: list[bytes | mmap.mmap] = []
        self._held: list[_Held] = []
        self._mapped: tuple[Path, int, tuple[int, int]] | None = None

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
        if held := self._find(tensor):
            external.point(tensor, location=name, offset=held.start, length=held.end - held.start)

    def __getstate__(self) -> dict[str, Any]:
        buffers = [each if isinstance(each, bytes) else bytes(self.file()) for each in self._buffers]
        return {"_buffers": buffers, "_held": self._held, "_mapped": None}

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
        return memoryview(self._buffers[buffer])


def _is_plain(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.DEFAULT and not tensor.external_data
