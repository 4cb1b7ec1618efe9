"""Tables whose cells have types: JSON Lines, JSON lists of objects, and Parquet."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.data.decoding import open_text, parse_json
from onnxdrop.data.feed import CHUNK_BYTES, Context, listing, objects, reading
from onnxdrop.data.tables.table import CHUNK_CELLS, Cells, Table, check_width
from onnxdrop.errors import InputError
from onnxdrop.extras import require
from onnxdrop.signature import Array

_HEAD_ROWS = 200


def open_json_lines(path: Path, context: Context) -> Table:
    file = open_text(path, context)

    def records() -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(file.lines(), 1):
            if text.strip():
                yield line, parse_json(text, f"line {line} of {path}")

    return _records_table(path, records, file.line_count, context, has_lines=True)


def from_records(path: Path, records: list[Any], context: Context) -> Table:
    return _records_table(path, lambda: enumerate(records, 1), len(records), context, has_lines=False)


def _records_table(
    path: Path, records: Callable[[], Iterator[tuple[int, Any]]], total: int, context: Context, has_lines: bool
) -> Table:
    """Objects are rows of named cells. Any other value is a row of one cell."""
    _, first = next(records(), (0, ...))
    if first is ...:
        raise InputError(f"{path} holds no rows.")
    named = isinstance(first, dict)
    check_width(path, len(first) if named else 1)
    row_size = len(json.dumps(first))
    step = max(1, min(CHUNK_CELLS, CHUNK_BYTES // (8 * row_size)))
    head = itertools.islice(records(), min(step, _HEAD_ROWS))
    keys = (
        dict.fromkeys(key for _, record in head if isinstance(record, dict) for key in record) if named else {"": None}
    )
    if not keys:
        raise InputError(f"the objects in {path} are empty.")

    def cells(number: int, record: Any) -> list[Any]:
        where = f"{'line' if has_lines else 'row'} {number} of {path}"
        if isinstance(record, dict) != named:
            raise InputError(f"{where} is {'not ' * named}an object, unlike the first row. Write all rows alike.")
        if not named:
            return [record]
        if not record.keys() <= keys.keys():
            unseen = [key for key in record if key not in keys]
            context.notice(f"{where} has {listing(unseen)}, which the first rows lack: ignored.", f"keys of {path}")
        return [record.get(key) for key in keys]

    def chunks() -> Iterator[Cells]:
        stream, done = records(), 0
        while part := list(itertools.islice(stream, step)):
            values = objects([cell for number, record in part for cell in cells(number, record)])
            yield Cells(values.reshape(len(part), -1), done, [number for number, _ in part] if has_lines else None)
            done += len(part)

    context.used.add("decimal")
    return Table(str(path), list(keys), total, next(chunks()), chunks, context.options.decimal, ordered=False)


def open_parquet(path: Path, context: Context) -> Table:
    parquet = require("pyarrow.parquet", "parquet", "reading Parquet")
    with reading(path, "Parquet"), path.open("rb") as handle:
        file = parquet.ParquetFile(handle)
        total, names = file.metadata.num_rows, file.schema_arrow.names
        if not total or not names:
            raise InputError(f"{path} holds no rows.")
        check_width(path, len(names))
        values = sum(file.metadata.row_group(0).column(at).num_values for at in range(file.metadata.num_columns))
        width = values // max(1, file.metadata.row_group(0).num_rows)
    # Each column of each chunk costs a call, so a chunk is long unless its rows are huge.
    step = max(1, min(1024, 32 * CHUNK_CELLS // max(1, width)))

    def chunks() -> Iterator[Cells]:
        with reading(path, "Parquet"), path.open("rb") as handle:
            done = 0
            file = parquet.ParquetFile(handle, pre_buffer=False, buffer_size=1 << 16)
            for batch in file.iter_batches(step, use_threads=False):
                cells = np.empty((batch.num_rows, len(names)), object)
                for at, column in enumerate(batch.columns):
                    cells[:, at] = _parquet_cells(column)
                yield Cells(cells, done)
                done += batch.num_rows

    context.used.add("decimal")
    # pandas stores an unnamed index under this name.
    shown = ["" if name == "__index_level_0__" else name for name in names]
    return Table(str(path), shown, total, next(chunks()), chunks, context.options.decimal)


def _parquet_cells(column: Any) -> Array:
    import pyarrow as pa

    if not column.null_count and (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        return np.asarray(column)
    return objects(column.to_pylist())
