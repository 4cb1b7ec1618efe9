"""What a run has done so far, in a file beside its output, so that `--resume` can go on after a kill.

The file holds the mark of the process that writes it, then frames of MessagePack: a header, and an entry for each step.
Each frame has its length and its checksum in front, so one that a kill cut short is dropped.
"""

import contextlib
import hashlib
import io
import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Final

import msgspec
import numpy as np

from onnxdrop.atomic import PROCESS_MARK, remove_temporaries
from onnxdrop.cells import objects
from onnxdrop.errors import InputError, OnnxdropError, OutputError
from onnxdrop.signature import Array
from onnxdrop.tasks.findings import as_records
from onnxdrop.writers.records import flatten, is_records

_FRAME: Final = struct.Struct("<QI")
_NUMBERS, _TEXTS, _RECORDS = 1, 2, 3


@dataclass(frozen=True)
class Header:
    """`facts` holds a digest of each thing that must not change, by what a message calls it."""

    seed: int
    facts: dict[str, str]


def digest(files: Sequence[Path], *values: object) -> str:
    found = hashlib.sha256(ascii(values).encode())
    for path in files:
        # A file that cannot be read is for its reader to report.
        with contextlib.suppress(OSError), path.open("rb") as file:
            found.update(hashlib.file_digest(file, "sha256").digest())
    return found.hexdigest()


class Journal:
    """With `resume`, `earlier` is the header of the run that was stopped, if there was one."""

    def __init__(self, output: Path, resume: bool) -> None:
        self._output = output
        name = output.name if len(output.name) <= 50 else digest((), output.name)
        self.path = output.with_name(f".{name}.resume")
        self.earlier: Header | None = None
        self._file: IO[bytes] = io.BytesIO()
        self._appended = 0
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") if resume else io.BytesIO() as file:
            self.earlier = next((msgspec.convert(each, Header) for each, _ in _frames(file)), None)

    @contextlib.contextmanager
    def open(self, header: Header, folders: Sequence[Path]) -> Iterator[None]:
        """The file outlasts only a block that is interrupted. `folders` may hold a killed run's scraps."""
        for what in (
            name for name in header.facts if self.earlier and header.facts[name] != self.earlier.facts.get(name)
        ):
            raise InputError(
                f"cannot resume {self._output}: {what} changed since the run stopped. Undo the change, or leave out "
                "--resume to start again."
            )
        if not self.earlier:
            self.path.unlink(missing_ok=True)
        with self.path.open("r+b" if self.earlier else "x+b") as self._file:
            mark = self._file.read(len(PROCESS_MARK)).decode(errors="replace")
            for folder in folders if mark else ():
                remove_temporaries(folder, mark)
            self._file.seek(0)
            self._file.write(PROCESS_MARK.encode())
            self._file.flush()
            if not self.earlier:
                self.append(header)
            try:
                yield
            except OnnxdropError as error:
                # A full disk must not cost the work of the run before.
                if not isinstance(error, OutputError) or not self.earlier:
                    self.path.unlink(missing_ok=True)
                raise
            except BaseException:
                # The header, and a step that would be run again, are not worth a file.
                if not self.earlier and self._appended < 3:
                    self.path.unlink(missing_ok=True)
                raise
            self.path.unlink(missing_ok=True)

    def replay(self) -> Iterator[dict[str, Any]]:
        """The earlier entries but the last, whose rows are run again: they show the run what its results look like."""
        frames = _frames(self._file)
        _, end = next(frames)
        last = next(frames, None)
        for frame in frames:
            assert last is not None
            yield last[0]
            end, last = last[1], frame
        self._file.seek(end)
        self._file.truncate()

    def append(self, entry: Header | Mapping[str, Any]) -> None:
        data = msgspec.msgpack.encode(entry, enc_hook=_pack)
        self._file.writelines([_FRAME.pack(len(data), zlib.crc32(data)), data])
        self._file.flush()
        self._appended += 1


def _frames(file: IO[bytes]) -> Iterator[tuple[Any, int]]:
    """Each whole frame, and where it ends."""
    size = file.seek(0, io.SEEK_END)
    file.seek(len(PROCESS_MARK))
    while len(front := file.read(_FRAME.size)) == _FRAME.size:
        length, checksum = _FRAME.unpack(front)
        if not 0 < length <= size or zlib.crc32(data := file.read(length)) != checksum:
            return
        yield msgspec.msgpack.decode(data, ext_hook=_unpack), file.tell()


def _pack(values: Array) -> msgspec.msgpack.Ext:
    if is_records(values):
        return msgspec.msgpack.Ext(_RECORDS, msgspec.msgpack.encode(flatten(values), enc_hook=_pack))
    if values.dtype == object:
        # JSON, unlike MessagePack, can hold the half characters in a file's name that is not UTF-8.
        return msgspec.msgpack.Ext(_TEXTS, json.dumps([values.shape, values.ravel().tolist()]).encode())
    np.lib.format.write_array(buffer := io.BytesIO(), values, allow_pickle=False)
    return msgspec.msgpack.Ext(_NUMBERS, buffer.getvalue())


def _unpack(code: int, data: memoryview) -> Array:
    if code == _RECORDS:
        counts, fields = msgspec.msgpack.decode(data, ext_hook=_unpack)
        return objects(np.split(as_records(**fields), np.cumsum(counts)[:-1]))
    if code == _TEXTS:
        shape, cells = json.loads(bytes(data))
        return objects(cells).reshape(shape)
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
