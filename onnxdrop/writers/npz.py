"""Results as .npz. A zip file takes its members one after another, so each column waits in a file of its own."""

import contextlib
import json
import math
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxdrop.cells import in_pieces
from onnxdrop.signature import Array
from onnxdrop.writers.records import flatten, is_records
from onnxdrop.writers.text import Columns, Write


def filler(dtype: np.dtype[Any]) -> object:
    """What stands where there is no value."""
    return {"f": np.nan, "i": -1, "U": "", "O": ""}.get(dtype.kind, 0)


class _Spool:
    """The blocks of one column, on disk."""

    def __init__(self, file: IO[bytes], first: Array) -> None:
        self._file = file
        self._blocks = self.rows = 0
        self.dtype: np.dtype[Any] = first.dtype
        self.row_shape: tuple[int, ...] = first.shape[1:]
        self.ragged = False

    def append(self, block: Array) -> None:
        self.ragged = self.ragged or block.shape[1:] != self.row_shape
        self.row_shape = tuple(max(sizes) for sizes in zip(self.row_shape, block.shape[1:], strict=True))
        self.dtype = np.promote_types(self.dtype, block.dtype)
        self._blocks += 1
        self.rows += len(block)
        np.lib.format.write_array(self._file, np.ascontiguousarray(block), allow_pickle=False)

    def blocks(self) -> Iterator[Array]:
        self._file.seek(0)
        for _ in range(self._blocks):
            yield np.lib.format.read_array(self._file, allow_pickle=False)

    def padded(self) -> Iterator[Array]:
        for block in self.blocks():
            if block.shape[1:] == self.row_shape:
                yield block.astype(self.dtype, copy=False)
                continue
            for row in block:
                full = np.full((1, *self.row_shape), filler(self.dtype), self.dtype)
                full[0, ...][tuple(slice(size) for size in row.shape)] = row
                yield full

    def close(self) -> None:
        self._file.close()


@contextlib.contextmanager
def npz_writer(path: Path, metadata: Mapping[str, object], row_axes: Mapping[str, int]) -> Iterator[Write]:
    """Rows of different shapes are padded with NaN, -1 or "", and NAME.shape then holds each one's own."""
    spools: dict[str, _Spool] = {}

    def write(columns: Columns) -> None:
        for name, values in _arrays(columns):
            block = values.astype(str) if values.dtype == object else values
            if name not in spools:
                spools[name] = _Spool(stack.enter_context(_scratch(path.parent)), block)
            spools[name].append(block)

    with contextlib.ExitStack() as stack:
        yield write
        with zipfile.ZipFile(path, "w") as archive:
            for name, spool in spools.items():
                axis = row_axes.get(name, 0)
                shape = (*spool.row_shape[:axis], spool.rows, *spool.row_shape[axis:])
                _add(archive, name, shape, spool.dtype, _moved(spool, axis, path.parent) if axis else spool.padded())
                if spool.ragged:
                    shapes = (np.tile(np.array(block.shape[1:], np.int64), (len(block), 1)) for block in spool.blocks())
                    _add(archive, f"{name}.shape", (spool.rows, len(spool.row_shape)), np.dtype(np.int64), shapes)
                spool.close()
            stored = np.array(json.dumps(metadata))
            _add(archive, "metadata", (), stored.dtype, iter([stored]))


def _arrays(columns: Columns) -> Iterator[tuple[str, Array]]:
    for name, values in columns.items():
        if is_records(values):
            counts, fields = flatten(values)
            yield f"{name}.count", counts
            yield from ((f"{name}.{field}", each) for field, each in fields.items())
        else:
            yield name, values


def _scratch(folder: Path) -> IO[bytes]:
    """A nameless file beside the result, since the system's temporary folder is often memory."""
    return tempfile.TemporaryFile(dir=folder)


def _add(
    archive: zipfile.ZipFile, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], parts: Iterator[Array]
) -> None:
    # A ZipInfo carries no clock time, so equal results make equal files.
    with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for part in parts:
            for piece in in_pieces(part):
                member.write(piece)


def _moved(spool: _Spool, axis: int, folder: Path) -> Iterator[Array]:
    """The column's bytes with its rows on `axis`: each block is scattered into a second file, which is then read."""
    row_bytes = math.prod(spool.row_shape[axis:]) * spool.dtype.itemsize
    with _scratch(folder) as file:
        done = 0
        for block in spool.padded():
            stripes = block.reshape(len(block), math.prod(spool.row_shape[:axis]), -1).swapaxes(0, 1)
            for index, stripe in enumerate(stripes):
                file.seek((index * spool.rows + done) * row_bytes)
                file.write(stripe.tobytes())
            done += len(block)
        file.seek(0)
        while data := file.read(1 << 20):
            yield np.frombuffer(data, np.uint8)
