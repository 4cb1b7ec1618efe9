"""The rows to calibrate or evaluate on, from arrays or from files. Files are streamed, once for each pass."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxdrop.batch import Batch
from onnxdrop.data import Source
from onnxdrop.data.feed import FOLDER
from onnxdrop.data.formats import SUFFIXES, split_key
from onnxdrop.data.label_tables import Wanted
from onnxdrop.data.labels import read_label_sets, read_row_labels
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.data.tables.feeding import label_list
from onnxdrop.data.tables.ids import Ids
from onnxdrop.errors import InputError, OptionError
from onnxdrop.notices import Notices
from onnxdrop.origins import Frame, frame_of, images_in
from onnxdrop.predict.hashes import row_hashes
from onnxdrop.predict.predictor import Predictor
from onnxdrop.signature import InputSpec

LONGEST_CAPTION = 300


class Examples:
    """Opening reads every row once, so that bad input is refused before any sampling.

    Attributes:
        hashes: of each row's inputs.
        captions: by position, the id or text of the rows that have one.
        kept: the cells of the first of `keep_columns`, by its name.
        ids: by position, the path or id of the rows that have one.
        frames: by position, where the model's input lies in the rows that are images.
        are_image_files: the frames can read their pictures again.
        largest: a batch whose rows are as large as any, if the rows differ in size.
    """

    def __init__(self, predictor: Predictor, inputs: Inputs, **changes: Any) -> None:
        self.source, specs = open_whole(predictor, inputs, **changes), predictor.engine.inputs
        self.captions: dict[int, str] = {}
        self.ids: dict[int, str] = {}
        self.frames: dict[int, Frame] = {}
        self.largest: Batch | None = None
        self.are_image_files, most = bool(self.source.opened.context.images), 0
        positions, hashes, kept = [], [], dict[str, list[NDArray[Any]]]()
        for batch in self.source:
            positions.append(batch.rows)
            for name in list(batch.kept)[:1]:
                kept.setdefault(name, []).append(batch.kept[name])
            hashes.append(row_hashes(batch.inputs, specs))
            self.captions |= captions(batch)
            self.ids |= zip(batch.rows.tolist(), batch.ids or (), strict=False)
            self.frames |= zip(batch.rows.tolist(), _frames(batch, specs), strict=False)
            if (size := sum(values.size for values in batch.inputs.values()) // len(batch.rows)) > most:
                self.largest, most = batch if most else None, size
        self.count = sum(map(len, positions))
        order = np.argsort(np.concatenate(positions))
        self.hashes = np.concatenate(hashes)[order]
        self.kept = {name: np.concatenate(parts)[order] for name, parts in kept.items()}

    def wanted(self, classes: Sequence[str] | None = None) -> Wanted:
        """What the readers of labels need to know of these rows."""
        return Wanted(self.count, lambda: self._row_ids, classes or (), self.source.opened.context.options.label_set)

    @cached_property
    def _row_ids(self) -> list[Ids]:
        feeds, column = self.source.opened.feeds, self.source.opened.context.options.id_column
        found = [each for feed in feeds for each in feed.ids() if len(each.cells) == self.count]
        if len(self.ids) == self.count:
            cells, are_files = [self.ids[row] for row in range(self.count)], self.are_image_files and not column
            if not any(each.cells == cells for each in found):
                found.insert(0, Ids(column, cells, are_files=are_files))
        return found


def open_whole(predictor: Predictor, inputs: Inputs, **changes: Any) -> Source:
    """For a command that needs every row, with its statistics and not its lists."""
    if predictor.options.reading.on_error != "stop":
        raise OptionError("only mc-infer and select can skip rows. Leave out on_error.")
    return predictor.open(inputs, lists=False, **changes)


def captions(batch: Batch) -> dict[int, str]:
    """By position, the id and the text of rows that have one."""
    columns = [column for column in (batch.ids, batch.texts) if column is not None]
    return {
        row: _shortened(": ".join(cells)) for row, *cells in zip(batch.rows.tolist(), *columns, strict=True) if cells
    }


def _frames(batch: Batch, specs: Sequence[InputSpec]) -> list[Frame]:
    """An image that came as an array is its own frame, which is kept without its pixels."""
    if batch.origins is not None:
        return [each for each in batch.origins if isinstance(each, Frame)]
    images = images_in(batch.inputs, specs)
    return [] if images is None else [frame_of(np.broadcast_to(np.uint8(0), images.shape[1:]))] * len(batch.rows)


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_CAPTION else text[: LONGEST_CAPTION - 3] + "..."


def _array(labels: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(labels)
    except ValueError as error:
        raise InputError(f"the labels cannot be made an array ({error}). Give each row as many.") from error


def _array_of_sets(labels: Any) -> NDArray[Any]:
    with contextlib.suppress(ValueError):
        if (table := np.asarray(labels)).dtype != object or table.ndim != 1:
            return table
    return np.array([label_list(row) for row in labels])


def label_column(labels: ArrayLike | PathLike, inputs: Inputs) -> str | None:
    """The column that `labels` names, or None if it is a file or an array."""
    if not isinstance(labels, str) or os.path.isfile(labels):
        return None
    if isinstance(inputs, Mapping):
        return labels if labels in inputs or labels == FOLDER else None
    file, _ = split_key(labels)
    # A missing file is reported as one, not as a missing column.
    return None if file.suffix.lower() in SUFFIXES or labels.startswith(("/", "./", "../")) else labels


def open_labelled(
    predictor: Predictor, inputs: Inputs, labels: ArrayLike | PathLike, *, masks: bool, **changes: Any
) -> tuple[Examples, str | None]:
    """The rows, and their column of labels if they have one. A column wins over a folder of the same name.

    Where `masks` are expected, a name that is neither is left to be reported as a missing folder.
    """
    if (column := label_column(labels, inputs)) is not None:
        with contextlib.suppress(*[InputError] * (masks or os.path.isdir(column))):
            return Examples(predictor, inputs, label_column=column, **changes), column
    return Examples(predictor, inputs, **changes), None


def written_labels(
    rows: Examples, labels: ArrayLike | PathLike, column: str | None, classes: Sequence[str], notices: Notices
) -> NDArray[Any]:
    """One entry for each row, as it was written. Where a row can have any number, lists are spelled as text."""
    are_sets = rows.source.opened.context.options.label_set is not None
    if column is not None:
        return rows.source.labels()
    if isinstance(labels, str | os.PathLike):
        return (read_label_sets if are_sets else read_row_labels)(labels, rows.wanted(classes), notices)
    return _array_of_sets(labels) if are_sets else _array(labels)


def open_unlabelled(predictor: Predictor, inputs: Inputs, column: str | None, wider: Mapping[str, Any]) -> Examples:
    """Rows that are read like the labelled ones. They may lack the column of labels, and those that `wider` keeps."""
    labelled = [{"label_column": column}] if column else []
    tries = [*({**wider, **each} for each in labelled if wider), *labelled, *([dict(wider)] if wider else [])]
    for changes in () if isinstance(inputs, Mapping) else tries:
        with contextlib.suppress(InputError):
            return Examples(predictor, inputs, **changes)
    return Examples(predictor, inputs)
