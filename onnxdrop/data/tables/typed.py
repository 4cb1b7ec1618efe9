"""Tables that other libraries read: Parquet, Feather and Arrow, and workbooks."""

import csv
import itertools
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.cells import listing, objects
from onnxdrop.data.decoding import TextFile
from onnxdrop.data.feed import Context, reading
from onnxdrop.data.tables.table import CHUNK_CELLS, Cells, Table, check_width
from onnxdrop.errors import InputError
from onnxdrop.extras import require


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
            cells = np.empty((batch.num_rows, len(names)), object)
            for at, column in enumerate(batch.columns):
                numeric = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
                cells[:, at] = np.asarray(column) if numeric and not column.null_count else objects(column.to_pylist())
            yield Cells(cells, done)
            done += batch.num_rows

    if not (first := next(batches(1), None)) or not first.num_columns:
        raise InputError(f"{path} holds no rows.")
    check_width(path, first.num_columns)
    # Each column of each chunk costs a call, so a chunk is long unless its rows are huge.
    step = max(1, min(1024, 256 * CHUNK_CELLS // max(1, first.nbytes)))
    context.used.add("decimal")
    # pandas stores an unnamed index under such a name.
    names = ["" if name.startswith("__index_level_") else name for name in first.schema.names]
    total = parquet.read_metadata(path).num_rows if is_parquet else sum(each.num_rows for each in batches(1 << 30))
    return Table(str(path), names, total, next(chunks()), chunks, context.options.decimal)


def sheet_as_text(path: Path, context: Context) -> TextFile:
    """One sheet as CSV in a scratch file, so that its title and header are found as any other table's are."""
    openpyxl = require("openpyxl", "excel", "reading a workbook")
    context.used.add("sheet")
    handle, scratch = tempfile.mkstemp(".csv")
    opener = partial(open, scratch, encoding="utf-8", newline="")
    weakref.finalize(opener, os.remove, scratch)
    with reading(path, "a workbook"), path.open("rb") as source, warnings.catch_warnings(action="ignore"):
        book = openpyxl.load_workbook(source, read_only=True, data_only=True)
        shown = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        name = context.options.sheet or (context.hint("sheet") if context.hint("sheet") in shown else shown[0])
        if name not in book:
            raise InputError(f"{path} has no sheet {name!r}, only {listing(shown)}. Name one with --sheet.")
        if len(shown) > 1 and not context.options.sheet:
            context.notices.add(
                "sheet", f"{path} has the sheets {listing(shown)}, and {name!r} is read. --sheet picks another."
            )
        # A sheet's stated size can be wrong. Without it, a row ends at its last cell.
        book[name].reset_dimensions()
        width, count = 0, itertools.count()
        with open(handle, "w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            for row, _ in zip(book[name].values, count, strict=False):
                width = max(width, len(row))
                writer.writerow([*row, *[None] * (width - len(row))] if row else [])
    return TextFile(path, opener, next(count), True)
