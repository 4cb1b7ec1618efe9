"""A run's results so far, in a file beside its output. The output is written from it once every row is there.

The file holds the mark of the process that writes it, then frames of MessagePack: a header, and an entry for each step.
Each frame has its length and its checksum in front, so one that a kill cut short is dropped. Large arrays follow their
frame's MessagePack as they lie in memory, so that they are never copied. Nothing that is in the file is given up until
there is something to put in its place.
"""

import contextlib
import hashlib
import io
import itertools
import json
import operator
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Final, Self

import msgspec
import numpy as np

from onnxdrop.atomic import PROCESS_MARK, cannot_write, destination, open_like, remove_temporaries
from onnxdrop.cells import in_pieces, objects
from onnxdrop.errors import InputError, OutputError
from onnxdrop.signature import Array
from onnxdrop.tasks.common.findings import as_records
from onnxdrop.writers.records import flatten, is_records

# The bytes of the whole frame and of its MessagePack, and its checksum.
_FRAME: Final = struct.Struct("<QQI")
_NUMBERS, _TEXTS, _RECORDS, _LARGE = 1, 2, 3, 4
_LARGE_BYTES: Final = 1 << 20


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


Entry = dict[str, Any]


class Journal:
    """While it is open, no other run can write the same output. It outlasts a run that fails with work done.

    Attributes:
        earlier: the header of a run that was stopped, if there was one.
    """

    def __init__(self, output: Path) -> None:
        self._output, self._target = output, destination(output, follow_link=True)
        name = self._target.name if len(self._target.name) <= 50 else digest((), self._target.name)
        self.path = self._target.with_name(f".{name}.resume")
        self.earlier: Header | None = None
        self._header: Header | None = None
        self._end = 0

    def __enter__(self) -> Self:
        try:
            self._file = self._locked()
        except OSError as error:
            raise cannot_write(self._output, error) from error
        self._mark = self._file.read(len(PROCESS_MARK)).decode(errors="replace")
        with contextlib.suppress(msgspec.MsgspecError):
            self.earlier = next((msgspec.convert(each, Header) for each, _ in _frames(self._file)), None)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._file:
            # A header, and a step that would be run again, are not worth a file.
            if kind is None or len(list(itertools.islice(_frames(self._file, decode=False), 3))) < 3:
                _remove(self.path, self._file)

    def start(self, header: Header, folders: Sequence[Path]) -> None:
        """Begin at the first row. `folders` may hold a killed run's temporary files, as that of the output may."""
        self._header, self._end = header, 0
        for folder in (self._target.parent, *folders) if self._mark else ():
            remove_temporaries(folder, self._mark)

    def resume(self, header: Header, is_usable: Callable[[Entry], bool]) -> Iterator[Entry]:
        """After `start`: the earlier entries that can stay. The last one's rows are run again, as they show the run
        what its results look like.
        """
        assert self.earlier is not None
        for what in (name for name, fact in header.facts.items() if fact != self.earlier.facts.get(name)):
            raise InputError(
                f"cannot resume {self._output}: {what} changed since the run stopped. Undo the change, or leave out "
                "--resume to start again."
            )
        frames = _frames(self._file)
        _, self._end = next(frames)
        for (entry, end), _ in itertools.pairwise(frames):
            if not is_usable(entry):
                break
            self._end = end
            yield entry

    def append(self, entry: Mapping[str, Any]) -> None:
        try:
            self._file.seek(0)
            self._write(PROCESS_MARK.encode())
            self._file.truncate(self._end or len(PROCESS_MARK))
            self._file.seek(0, io.SEEK_END)
            for each in (entry,) if self._end else (self._header, entry):
                self._write_frame(each)
            self._end = self._file.tell()
        except OSError as error:
            raise cannot_write(self._output, error) from error

    def entries(self) -> Iterator[Entry]:
        """Each was written by this run, or checked by `resume`."""
        return map(operator.itemgetter(0), itertools.islice(_frames(self._file, check=False), 1, None))

    def _write_frame(self, value: object) -> None:
        large: list[Array] = []
        data = msgspec.msgpack.encode(value, enc_hook=partial(_pack, large))
        checksum = zlib.crc32(data)
        for piece in itertools.chain(*map(in_pieces, large)):
            checksum = zlib.crc32(piece, checksum)
        self._write(_FRAME.pack(len(data) + sum(each.nbytes for each in large), len(data), checksum))
        self._write(data)
        for piece in itertools.chain(*map(in_pieces, large)):
            self._write(piece)

    def _write(self, data: bytes | memoryview) -> None:
        """The file has no buffer, in which a failed write would fail again. So one call may take only a part."""
        left = memoryview(data)
        while left:
            left = left[self._file.write(left) :]

    def _locked(self) -> IO[bytes]:
        while True:
            file = open(open_like(self.path, self._target, os.O_RDWR | os.O_CREAT), "r+b", buffering=0)  # noqa: SIM115
            if not _lock(file):
                file.close()
                raise OutputError(f"another run is writing {self._output}. Wait for it to end, or choose another name.")
            # The run that held the lock may have removed the file since it was opened here.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                    return file
            file.close()


if sys.platform == "win32":
    import msvcrt

    def _lock(file: IO[bytes]) -> bool:
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _remove(path: Path, file: IO[bytes]) -> None:
        file.close()
        path.unlink(missing_ok=True)

else:
    import fcntl

    def _lock(file: IO[bytes]) -> bool:
        """The system lets go of it when the process ends, however that happens. Some network drives have no locks."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _remove(path: Path, file: IO[bytes]) -> None:
        path.unlink(missing_ok=True)


def _frames(file: IO[bytes], *, decode: bool = True, check: bool = True) -> Iterator[tuple[Any, int]]:
    """Each whole frame, and where it ends."""
    size = file.seek(0, io.SEEK_END)
    file.seek(len(PROCESS_MARK))
    while len(front := file.read(_FRAME.size)) == _FRAME.size:
        length, packed, checksum = _FRAME.unpack(front)
        if not 0 < packed <= length <= size - file.tell():
            return
        data, large = _read(file, packed), _read(file, length - packed)
        if check and zlib.crc32(large, zlib.crc32(data)) != checksum:
            return
        yield msgspec.msgpack.decode(data, ext_hook=partial(_unpack, large)) if decode else None, file.tell()
        del large


def _read(file: IO[bytes], length: int) -> memoryview:
    """One call to the system gives 2 GiB at most."""
    data = left = memoryview(np.empty(length, np.uint8).data)
    while left and (count := file.readinto(left)):  # type: ignore[attr-defined]
        left = left[count:]
    return data


def _pack(large: list[Array], values: Array) -> msgspec.msgpack.Ext:
    """It adds to `large` the arrays that are to follow."""
    if is_records(values):
        return msgspec.msgpack.Ext(_RECORDS, msgspec.msgpack.encode(flatten(values), enc_hook=partial(_pack, large)))
    if values.dtype == object:
        # JSON, unlike MessagePack, can hold the half characters in a file's name that is not UTF-8.
        return msgspec.msgpack.Ext(_TEXTS, json.dumps([values.shape, values.ravel().tolist()]).encode())
    if values.nbytes >= _LARGE_BYTES:
        place = sum(each.nbytes for each in large), values.dtype.str, values.shape
        large.append(values)
        return msgspec.msgpack.Ext(_LARGE, msgspec.msgpack.encode(place))
    np.lib.format.write_array(buffer := io.BytesIO(), values, allow_pickle=False)
    return msgspec.msgpack.Ext(_NUMBERS, buffer.getvalue())


def _unpack(large: memoryview, code: int, data: memoryview) -> Array:
    if code == _LARGE:
        offset, dtype, shape = msgspec.msgpack.decode(data)
        return np.ndarray(shape, dtype, large, offset)
    if code == _RECORDS:
        counts, fields = msgspec.msgpack.decode(data, ext_hook=partial(_unpack, large))
        return objects(np.split(as_records(**fields), np.cumsum(counts)[:-1]))
    if code == _TEXTS:
        shape, cells = json.loads(bytes(data))
        return objects(cells).reshape(shape)
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
