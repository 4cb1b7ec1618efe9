"""Reading the batches of a Ray data set, whose rows carry their own numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxdrop.batch import Batch
from onnxdrop.cells import is_ragged, listing, objects
from onnxdrop.data.feed import Chunk, split_by_shape
from onnxdrop.data.tables.table import fold
from onnxdrop.errors import InputError, OptionError, RowError
from onnxdrop.notices import Notices
from onnxdrop.options.reading import ReadOptions
from onnxdrop.predict import batching
from onnxdrop.predict.predictor import Predictor
from onnxdrop.signature import Array

Columns = Mapping[str, Any]


class DatasetReader:
    """
    Args:
        row_ids: the column of whole numbers that stand for the rows' positions.

    Attributes:
        notices: those of the latest batch.
    """

    def __init__(self, predictor: Predictor, row_ids: str) -> None:
        self.check(predictor.options.reading)
        self._predictor, self.row_ids, self.notices = predictor, row_ids, Notices()

    @staticmethod
    def check(reading: ReadOptions) -> None:
        if reading.on_error == "skip":
            raise OptionError("on Ray, a row that cannot be read is an error. Filter the dataset first.")

    def numbers(self, columns: Columns) -> Array:
        numbers = np.asarray(_needed(columns, self.row_ids))
        if numbers.dtype.kind not in "iu":
            raise InputError(f"the column {self.row_ids!r} must hold whole numbers, but holds {numbers.dtype}.")
        return numbers.astype(np.int64)

    def batches(self, columns: Columns) -> Iterator[tuple[Array, Batch]]:
        """Each can run by itself, and comes with the positions of its rows."""
        numbers, self.notices = self.numbers(columns), Notices()
        are_arrays = self._predictor.are_arrays(columns)
        try:
            for positions, part in (self._parts if are_arrays else self._table)(columns, len(numbers)):
                source = self._predictor.open(part)
                if source.total != len(positions):
                    raise InputError(f"each cell of {listing(list(part))} must hold a whole row of its input.")
                for batch in source.batches(len(positions) if are_arrays else None):
                    for each in batching.cut(self._predictor.engine, batch, self.notices):
                        yield positions[each.rows], replace(each, rows=numbers[positions[each.rows]])
                self.notices.merge(source.notices)
        except RowError as error:
            raise RowError(f"in the batch of the rows {listing(numbers.tolist(), 256)}: {error}") from error

    def _table(self, columns: Columns, count: int) -> Iterator[tuple[Array, Columns]]:
        """The rows' numbers are no part of them, unless an option names their column."""
        reading = self._predictor.options.reading
        named = {fold(name) for name in (reading.id_column or "", *(reading.keep_columns or "").split(","))}
        yield np.arange(count), {name: v for name, v in columns.items() if name != self.row_ids or fold(name) in named}

    def _parts(self, columns: Columns, count: int) -> Iterator[tuple[Array, Columns]]:
        """Arrays are read in parts of one shape, with their rows where the model has them."""
        specs, reading = self._predictor.engine.inputs, self._predictor.options.reading
        given = [spec for spec in specs if spec.name in columns or not spec.optional]
        chunk: Chunk = {spec.name: _as_array(_needed(columns, spec.name)) for spec in given}
        names = [name for name in columns if reading.id_column and fold(name) == fold(reading.id_column)]
        # Each row brings its own value of an input that a batch would share.
        one_by_one = any(spec.row_axis is None for spec in given)
        for chosen, alike in split_by_shape(chunk):
            positions = np.arange(count)[chosen]
            for rows in [slice(at, at + 1) for at in range(len(positions))] if one_by_one else [slice(None)]:
                part = {spec.name: _placed(alike[spec.name][rows], spec.row_axis) for spec in given}
                if names and reading.id_column:
                    part[reading.id_column] = np.asarray(columns[names[0]])[positions[rows]]
                yield positions[rows], part


def _needed(columns: Columns, name: str) -> Any:
    if name not in columns:
        raise InputError(f"the dataset has no column {name!r}, only {listing(list(columns))}. Add it.")
    return columns[name]


def _placed(rows: Array, axis: int | None) -> Array:
    return rows[0, ...] if axis is None else np.moveaxis(rows, 0, min(axis, rows.ndim - 1))


def _as_array(cells: Any) -> Array:
    """Arrow hands nested lists over as vectors of vectors."""
    values: Array = np.asarray(cells)
    if values.dtype != object or not len(values) or not isinstance(values[0], np.ndarray | list):
        return values
    rows = [_as_array(row) for row in values]
    return objects([np.stack(list(row)) if is_ragged(row) else row for row in rows])
