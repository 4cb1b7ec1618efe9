"""Arrays as input: .npy and .npz, which stream, ONNX tensors, JSON, and random values."""

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxdrop.cells import listing, objects
from onnxdrop.data import fit
from onnxdrop.data.features import FeatureMatcher
from onnxdrop.data.feed import CHUNK_BYTES, Chunk, Context, Feed, Part, Role, reading
from onnxdrop.data.preprocess import pixel_scaler
from onnxdrop.data.scenes import Tiled
from onnxdrop.errors import InputError, RowError
from onnxdrop.origins import image_inputs
from onnxdrop.signature import Array, InputSpec, Shape, holds_pixels, is_float, made_up, takes_text

Opener = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Stored:
    """An array that need not be in memory. `slices(axis, step)` walks an axis, which it moves to the front.

    `mapped` gives all of it, where that reads only the parts that are then used.
    """

    where: str
    shape: Shape
    dtype: np.dtype[Any]
    slices: Callable[[int, int], Iterator[Array]]
    mapped: Callable[[], Array] | None = None

    def whole(self) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        (array,) = self.slices(0, max(self.shape[:1], default=1))
        return array.reshape(self.shape)


# Lazy, so that an array that nothing asks for is never looked at.
Members = Mapping[str, Callable[[], Stored]]


def in_memory(values: Any, where: str) -> Stored:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"what {where} holds is not an array ({error}). Give rows of one shape.") from error
    return Stored(where, array.shape, array.dtype, functools.partial(_walk, array), lambda: array)


def open_npy(path: Path) -> Stored:
    with reading(path, "a NumPy array"):
        stored = _npy(str(path), lambda: path.open("rb"), path.stat().st_size)
    return replace(stored, mapped=functools.partial(np.load, path, mmap_mode="r"))


def open_npz(path: Path) -> Members:
    def member(info: zipfile.ZipInfo) -> Stored:
        @contextlib.contextmanager
        def opener() -> Iterator[IO[bytes]]:
            with zipfile.ZipFile(path) as archive, archive.open(info) as file:
                yield file

        return _npy(f"{info.filename.removesuffix('.npy')!r} in {path}", opener, info.file_size)

    with reading(path, "an .npz archive"), zipfile.ZipFile(path) as archive:
        return {info.filename.removesuffix(".npy"): functools.partial(member, info) for info in archive.infolist()}


def open_tensor(path: Path) -> tuple[str, Stored]:
    """The name and value of a serialised TensorProto."""
    import onnx

    with reading(path, "an ONNX tensor"):
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{path} keeps its values in another file. Save it with its values inside.")
        return tensor.name, in_memory(onnx.numpy_helper.to_array(tensor), str(path))


def from_json(value: object, where: str) -> Stored:
    """Nested lists of numbers or of strings, as an array."""
    try:
        array = np.array(value)
    except ValueError:
        raise RowError(
            f"the lists in {where} differ in length. Make them equal, or write one row a line in a .jsonl file."
        ) from None
    if array.dtype == object:
        raise RowError(f"{where} holds a null, an object or a huge integer among its values. Give plain numbers.")
    return in_memory(array, where)


def array_feed(name: str, arrays: Mapping[str | Role, Stored], specs: Sequence[InputSpec], context: Context) -> Feed:
    """Rows from an array for each of `specs`, and perhaps ids and labels."""
    by_name = {spec.name: spec for spec in specs}
    images = (spec for spec in image_inputs(specs) if len(spec.shape or ()) == 4 or len(context.input_names) == 1)
    tiled = next((Tiled(spec, side, context) for spec in images), None) if (side := context.options.tile) else None
    if tiled:
        by_name[tiled.spec.name] = tiled.spec
    layouts = {
        key: fit.fit_array(by_name[key], array.shape, array.dtype, array.where)
        if isinstance(key, str)
        else (0 if array.shape else None, array.shape[1:])
        for key, array in arrays.items()
    }
    counts = {key: 1 if axis is None else arrays[key].shape[axis] for key, (axis, _) in layouts.items()}
    if len(set(counts.values())) > 1:
        found = ", ".join(f"{arrays[key].where} has {rows}" for key, rows in counts.items())
        raise InputError(f"the inputs need the same number of rows, but {found}.")
    total = next(iter(counts.values()))
    step = 1 if tiled else max(1, CHUNK_BYTES // max(1, sum(8 * math.prod(row) for _, row in layouts.values())))
    scalers = {
        key: pixel_scaler(arrays[key].where, row, context)
        for key, (_, row) in layouts.items()
        if isinstance(key, str) and holds_pixels(arrays[key].dtype, row, by_name[key])
    }

    matchers = {spec.name: FeatureMatcher(spec, context.notices) for spec in specs if spec.features}

    def column(key: str | Role) -> Iterator[Array]:
        array, (axis, row) = arrays[key], layouts[key]
        if tiled and key == tiled.spec.name:
            yield from (objects([each]) for each in _lazy_rows(array, axis, row))
            return
        for part in [array.whole()[None]] if axis is None else array.slices(axis, step):
            part = part.reshape(len(part), *row)
            named = key is Role.ID
            yield (
                objects(list(map(str, (part.astype(str) if part.dtype.kind == "S" else part).tolist())))
                if named
                else part
            )

    def converted(name: str, values: Array, start: int, told: set[str]) -> Array:
        values = scalers[name](values) if name in scalers else values
        with reading(where := arrays[name].where, "an array"):
            if matcher := matchers.get(name):
                place = functools.partial(_place, where, start)
                values = matcher.matched(values.reshape(len(values), -1), place).reshape(values.shape)
            values = fit.convert(values, by_name[name], where, start)
        if not is_float(values.dtype) or name in told:
            return values
        sound = np.isfinite(values)
        if matcher:
            sound |= np.isnan(values) & matcher.takes_gaps.reshape(values.shape[1:])
        if not sound.all():
            told.add(name)
            first = start + int(np.argwhere(~sound)[0, 0]) + 1
            text = f"{where} holds NaN or infinity, first in row {first}. The model gets it as is."
            context.notices.add("not-finite-input", text, about=f"{where} {name}")
        return values

    def convert(raw: Chunk, start: int, told: set[str], rows: slice) -> Chunk:
        chunk: Chunk = {}
        for name in (name for name in by_name if name in raw):
            as_input = functools.partial(converted, name, start=start + rows.start, told=told)
            if tiled and name == tiled.spec.name:
                chunk |= tiled.array_chunk(raw[name][0], as_input)
            else:
                chunk[name] = as_input(raw[name][rows])
        return chunk

    def parts(with_inputs: bool) -> Iterator[Part]:
        keys = [key for key in arrays if with_inputs or isinstance(key, Role)]
        told: set[str] = set()
        for index, columns in enumerate(zip(*map(column, keys), strict=True)):
            raw = dict(zip(keys, columns, strict=True))
            roles: Chunk = {key: values for key, values in raw.items() if isinstance(key, Role)}
            yield Part(len(columns[0]), functools.partial(convert, raw, index * step, told), roles.copy)

    return Feed(name, total, tuple(by_name), parts, Role.ID in arrays)


def _place(where: str, first_row: int, row: int, column: int) -> str:
    return f"{where}, row {first_row + row + 1}, column {column + 1}"


def pick(path: Path | str, members: Members, specs: Sequence[InputSpec], context: Context) -> dict[str | Role, Stored]:
    """Match named arrays with inputs, and with the id and label options."""
    options = context.options
    keys: dict[str | Role, str] = {spec.name: spec.name for spec in specs if spec.name in members}
    for role, key, option in (
        (Role.ID, options.id_column, "id_column"),
        (Role.LABEL, options.label_column, "label_column"),
    ):
        if key is not None and key in members:
            keys[role] = key
            context.used.add(option)
    rest = [key for key in members if key not in keys.values()]
    required = [spec for spec in specs if not spec.optional] or specs
    if not any(isinstance(key, str) for key in keys):
        if len(required) != 1 or rest != ["arr_0"]:
            raise InputError(
                f"the model expects {listing([spec.name for spec in required])}, but {path} holds "
                f"{listing(list(members)) or 'nothing'}. Rename the arrays, or give one as INPUT={path}:KEY."
            )
        keys[required[0].name] = rest.pop()
    if rest:
        context.notices.add(
            "unused-arrays", f"{listing(rest)} in {path} went unused: the model has no input of that name."
        )
    return {key: members[member]() for key, member in keys.items()}


def random_arrays(specs: Sequence[InputSpec], rows: int, seed: int) -> dict[str | Role, Stored]:
    generator = np.random.default_rng(seed % (1 << 64))
    arrays: dict[str | Role, Stored] = {}
    for spec in specs:
        if spec.optional:
            continue
        has_categories = bool(spec.features) and all(each.categories for each in spec.features)
        if spec.shape is None or (takes_text(spec) and not has_categories):
            raise InputError(f"--random-input cannot make up {spec.name!r}, which is {spec.describe()}. Give a file.")
        free = (16,) * len(spec.shape) if len(spec.shape) != 4 else (1, 3, 224, 224)
        shape = [size if isinstance(size, int) else guess for size, guess in zip(spec.shape, free, strict=True)]
        if spec.row_axis is not None:
            shape[spec.row_axis] = rows
        arrays[spec.name] = in_memory(made_up(spec, shape, generator), "the random input")
    return arrays


def _lazy_rows(array: Stored, axis: int | None, shape: Shape) -> Iterator[Callable[[], Array]]:
    """For each row, what gives it. A file is mapped afresh each time, so that the pages already read leave memory."""

    def row(whole: Callable[[], Array], along: int | None, at: int) -> Array:
        return (whole() if along is None else np.moveaxis(whole(), along, 0)[at]).reshape(shape)

    if array.mapped:
        for at in range(1 if axis is None else array.shape[axis]):
            yield functools.partial(row, array.mapped, axis, at)
    else:
        for part in [array.whole()] if axis is None else array.slices(axis, 1):
            yield functools.partial(row, part.view, None, 0)


def _walk(array: Array, axis: int, step: int) -> Iterator[Array]:
    moved = np.moveaxis(np.atleast_1d(array), axis, 0)
    for start in range(0, len(moved), step):
        yield np.array(moved[start : start + step], order="C")


def _npy(where: str, opener: Opener, size: int) -> Stored:
    with reading(where, "a NumPy array"), opener() as file:
        if file.read(1) == b"\x80":
            raise InputError(f"{where} is a pickle, and loading one can run code. Save it with numpy.save.")
        file.seek(0)
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        raise InputError(
            f"{where} holds pickled Python objects, and loading them can run code. "
            "Save it with a numeric or string dtype."
        )
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or offset + needed > size:
        raise InputError(f"{where} is cut short: {dtype} {list(shape)} needs {needed} bytes, but has {size - offset}.")
    if 0 in shape[1:] or not dtype.itemsize:
        raise InputError(f"{where} holds {dtype} {list(shape)}, which has no values.")

    def slices(axis: int, step: int) -> Iterator[Array]:
        with reading(where, "a NumPy array"), opener() as file, contextlib.ExitStack() as stack:
            rows = shape[axis] if shape else 1
            if axis == 0 and not fortran:
                file.seek(offset)
                for start in range(0, rows, step):
                    part = (min(step, rows - start), *shape[1:])
                    yield np.frombuffer(file.read(math.prod(part) * dtype.itemsize), dtype).reshape(part)
                return
            plain = file
            if isinstance(file, zipfile.ZipExtFile):
                plain = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, plain)
                plain.flush()
            for start in range(0, rows, step):
                # Mapped afresh each time, so that the pages already read leave memory.
                mapped = np.memmap(plain, dtype, "r", offset, shape, "F" if fortran else "C")
                yield np.array(np.moveaxis(mapped, axis, 0)[start : start + step], order="C")

    return Stored(where, shape, dtype, slices)
