"""Results as Parquet. An array for each row becomes nested lists, which may differ in length."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.extras import require
from onnxdrop.signature import Array
from onnxdrop.writers.records import flatten, is_records
from onnxdrop.writers.text import Columns, Write

_GROUP_BYTES = 1 << 23
_GROUP_BLOCKS = 1024


def require_parquet() -> Any:
    return require("pyarrow.parquet", "parquet", "writing Parquet")


@contextlib.contextmanager
def parquet_writer(path: Path, metadata: Mapping[str, object]) -> Iterator[Write]:
    parquet = require_parquet()
    import pyarrow as pa

    held: list[Any] = []
    held_bytes = 0
    writer = None

    def flush() -> None:
        nonlocal writer, held_bytes
        table = pa.Table.from_batches(held).replace_schema_metadata({"onnxdrop": json.dumps(metadata)})
        if writer is None:
            # Statistics hardly ever repeat, so a dictionary of them is wasted work.
            repeating = [field.name for field in table.schema if pa.types.is_string(field.type)]
            writer = stack.enter_context(parquet.ParquetWriter(file, table.schema, use_dictionary=repeating))
        writer.write_table(table)
        held.clear()
        held_bytes = 0

    def write(columns: Columns) -> None:
        nonlocal held_bytes
        held.append(pa.record_batch([to_arrow(values) for values in columns.values()], names=list(columns)))
        held_bytes += held[-1].nbytes
        if held_bytes >= _GROUP_BYTES or len(held) >= _GROUP_BLOCKS:
            flush()

    with path.open("wb") as file, contextlib.ExitStack() as stack:
        yield write
        if held:
            flush()


def to_arrow(values: Array) -> Any:
    import pyarrow as pa

    if is_records(values):
        counts, fields = flatten(values)
        found = pa.StructArray.from_arrays(list(map(to_arrow, fields.values())), list(fields))
        return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *counts]), pa.int32()), found)
    nested = pa.array(values.ravel(), pa.string() if values.dtype.kind in "OU" else None)
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1) * values.shape[axis]
        nested = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), nested)
    return nested
