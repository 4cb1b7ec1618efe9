"""The data frames and series of pandas, polars and Arrow, which narwhals reads alike."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from onnxdrop.cells import listing, objects
from onnxdrop.data.tables.table import IN_MEMORY, Table, as_text, table_of
from onnxdrop.errors import InputError
from onnxdrop.signature import Array


class DataFrame(Protocol):
    """For annotations, which must not import the libraries."""

    @property
    def columns(self) -> Any: ...


def as_frame(given: object) -> Any:
    """A narwhals DataFrame or Series, or None for anything else."""
    if given is None or isinstance(given, str | os.PathLike | Mapping | list | tuple | np.ndarray):
        return None
    import narwhals.stable.v2 as nw
    from narwhals.exceptions import DuplicateError

    try:
        found = nw.from_native(given, allow_series=True, pass_through=True)
    except DuplicateError:
        names = Counter(getattr(given, "column_names", None) or list(getattr(given, "columns", ())))
        twice = [name for name, count in names.items() if count > 1]
        raise InputError(f"the data frame has several columns named {listing(twice)}. Rename them.") from None
    if isinstance(found, nw.LazyFrame):
        return found.collect()
    if isinstance(found, nw.DataFrame | nw.Series):
        return found
    # Arrow's record batches.
    return nw.from_arrow(found, backend="pyarrow") if hasattr(given, "__arrow_c_stream__") else None


def is_series(frame: Any) -> bool:
    return not hasattr(frame, "columns")


def index_of(frame: Any) -> Any:
    """That of pandas. The others have none."""
    import narwhals.stable.v2 as nw

    return None if frame is None else nw.maybe_get_index(frame)


def columns_of(frame: Any) -> dict[str, Array]:
    """By name, as `ByColumn` holds them. A series is one column."""
    if not len(frame) or not frame.shape[-1]:
        raise InputError(f"{IN_MEMORY} is a data frame or a series that holds no rows.")
    if is_series(frame):
        return {as_text(frame.name): _vector(frame)}
    kinds = frame.schema.dtypes()
    if len(set(kinds)) == 1 and kinds[0].is_float() and (block := frame.to_numpy()).dtype.kind == "f":
        vectors = list(block.T)
    else:
        vectors = list(map(_vector, frame.iter_columns()))
    columns = dict(zip(map(str, frame.columns), vectors, strict=True))
    if len(columns) < len(vectors):
        raise InputError(f"some of the columns {listing(frame.columns)} are spelled alike. Rename them.")
    return columns


def frame_table(frame: Any, columns: Mapping[str, Array]) -> Table:
    index = index_of(frame)
    names = () if index is None else index.names
    levels = [(as_text(name), partial(_level, index, at)) for at, name in enumerate(names) if str(name) not in columns]
    return replace(table_of(columns), index=levels)


def _level(index: Any, level: int, rows: slice) -> Array:
    return _vector(as_frame(index[rows].get_level_values(level).to_series()))


def _vector(series: Any) -> Array:
    """A gap among floats is NaN, and any other is None."""
    kind, gaps = series.dtype, series.is_null().to_numpy()
    is_plain = kind.is_float() or ((kind.is_integer() or kind.is_boolean()) and not gaps.any())
    if is_plain and (values := series.to_numpy()).dtype.kind in "biuf":
        return np.asarray(values)
    cells = objects(series.to_list())
    cells[gaps] = None
    return cells
