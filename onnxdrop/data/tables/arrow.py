"""Parquet, Feather and Arrow files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.cells import objects
from onnxdrop.data.feed import Context, reading
from onnxdrop.data.tables.table import CHUNK_CELLS, ByColumn, Cells, Table, as_text, check_width
from onnxdrop.errors import InputError
from onnxdrop.extras import require
from onnxdrop.signature import Array


def open_arrow(path: Path, context: Context, is_parquet: bool) -> Table:
    kind = "Parquet" if is_parquet else "Feather"
    parquet, pa = (require(name, "parquet", f"reading {kind}") for name in ("pyarrow.parquet", "pyarrow"))

    def batches(step: int) -> Iterator[Any]:
        with reading(path, kind), path.open("rb") as handle:
            if is_parquet:
                file = parquet.ParquetFile(handle, pre_buffer=False, buffer_size=1 << 16)
                yield from file.iter_batches(step, use_threads=False)
                return
            # Hugging Face's datasets are streams, which lack a file's first bytes.
            file = (pa.ipc.open_file if handle.peek(6)[:6] == b"ARROW1" else pa.ipc.open_stream)(handle)
            for batch in map(file.get_batch, range(file.num_record_batches)) if hasattr(file, "get_batch") else file:
                yield from (batch.slice(start, step) for start in range(0, batch.num_rows, step))

    def chunks() -> Iterator[Cells]:
        done = 0
        for batch in batches(step):
            yield Cells(ByColumn([_vector(column, pa) for column in batch.columns]), done)
            done += batch.num_rows

    if not (first := next(batches(1), None)) or not first.num_columns:
        raise InputError(f"{path} holds no rows.")
    check_width(path, first.num_columns)
    # Each column of each chunk costs a call, so a chunk is long unless its rows are huge.
    step = max(1, min(8192, 256 * CHUNK_CELLS // max(1, first.nbytes)))
    context.used.add("decimal")
    # pandas stores an unnamed index under such a name.
    names = ["" if name.startswith("__index_level_") else name for name in first.schema.names]
    with reading(path, kind):
        levels = (first.schema.pandas_metadata or {}).get("index_columns", ())
    total = parquet.read_metadata(path).num_rows if is_parquet else sum(each.num_rows for each in batches(1 << 30))
    index_columns = tuple(at for at, name in enumerate(first.schema.names) if name in levels)
    # Evenly spaced ids are only in the metadata, which outlasts a filter that leaves fewer rows.
    ranges = [(each, range(each["start"], each["stop"], each["step"])) for each in levels if isinstance(each, dict)]
    index = [(as_text(each["name"]), partial(_ids, ids)) for each, ids in ranges if len(ids) == total]
    head, decimal = next(chunks()), context.options.decimal
    return Table(str(path), names, total, head, chunks, decimal, index_columns=index_columns, index=index)


def _ids(ids: range, rows: slice) -> Array:
    return np.array(ids[rows])


def _vector(column: Any, pa: Any) -> Array:
    """A null among floats is NaN. Among whole numbers it is None, so that they stay whole."""
    if pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and not column.null_count):
        return np.asarray(column)
    return objects(column.to_pylist())
