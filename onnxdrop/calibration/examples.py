"""The rows to calibrate or evaluate on, from arrays or from files. Files are streamed, once for each pass."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxdrop.data import Batch, ReadOptions, Source, read_labels
from onnxdrop.data.formats import SUFFIXES, split_key
from onnxdrop.data.source import in_arrays
from onnxdrop.engine.inputs import check_feeds
from onnxdrop.errors import InputError, OptionError
from onnxdrop.origins import Frame, frame_of, images_in
from onnxdrop.pipeline.prints import of_rows
from onnxdrop.signature import Array, InputSpec

PathLike = str | os.PathLike[str]
Inputs = Mapping[str, ArrayLike] | PathLike | Sequence[PathLike]

LONGEST_CAPTION = 300


class Examples:
    """Opening reads every row once, so that bad input is refused before any sampling.

    Attributes:
        prints: each row's fingerprint.
        captions: by position, the id or text of the rows that have one.
        kept: the cells of the first of `keep_columns`, by its name.
        ids: by position, the path or id of the rows that have one.
        frames: by position, where the model's input lies in the rows that are images.
        largest: the inputs of a batch whose rows are as large as any, if the rows differ in size.
    """

    def __init__(self, inputs: Inputs, specs: Sequence[InputSpec], options: ReadOptions | None) -> None:
        self.source = open_inputs(inputs, specs, options)
        self.captions: dict[int, str] = {}
        self.ids: dict[int, str] = {}
        self.frames: dict[int, Frame] = {}
        self.largest: dict[str, Array] | None = None
        most = 0
        positions, prints, kept = [], [], dict[str, list[NDArray[Any]]]()
        for batch in self.source:
            positions.append(batch.rows)
            for name in list(batch.kept)[:1]:
                kept.setdefault(name, []).append(batch.kept[name])
            prints.append(of_rows(batch.inputs, specs))
            self.captions |= captions(batch)
            self.ids |= zip(batch.rows.tolist(), batch.ids or (), strict=False)
            self.frames |= zip(batch.rows.tolist(), _frames(batch, specs), strict=False)
            if (size := sum(values.size for values in batch.inputs.values()) // len(batch.rows)) > most:
                self.largest, most = batch.inputs if most else None, size
        self.count = sum(map(len, positions))
        order = np.argsort(np.concatenate(positions))
        self.prints = np.concatenate(prints)[order]
        self.kept = {name: np.concatenate(parts)[order] for name, parts in kept.items()}


def open_inputs(inputs: Inputs, specs: Sequence[InputSpec], options: ReadOptions | None) -> Source:
    if options and options.on_error != "stop":
        raise OptionError("only mc-infer can skip rows. Leave out on_error.")
    if isinstance(inputs, Mapping):
        batched = any(spec.row_axis is not None for spec in specs)
        return in_arrays(check_feeds(specs, inputs)[0] if batched else inputs, specs, options or ReadOptions())
    if not _are_paths(inputs):
        raise InputError(
            f"inputs must map names to arrays, or name files, but is a {type(inputs).__name__}. "
            f"The model's inputs are {[spec.name for spec in specs]}."
        )
    return Source(inputs, specs, options or ReadOptions())


def captions(batch: Batch) -> dict[int, str]:
    """By position, the id and the text of rows that have one."""
    columns = [column for column in (batch.ids, batch.texts) if column is not None]
    return {
        row: _shortened(": ".join(cells)) for row, *cells in zip(batch.rows.tolist(), *columns, strict=True) if cells
    }


def _frames(batch: Batch, specs: Sequence[InputSpec]) -> list[Frame]:
    """An image that came as an array is its own frame, which is kept without its pixels."""
    if batch._origins is not None:
        return [each for each in batch._origins if isinstance(each, Frame)]
    images = images_in(batch.inputs, specs)
    return [] if images is None else [frame_of(np.broadcast_to(np.uint8(0), images.shape[1:]))] * len(batch.rows)


def _are_paths(inputs: object) -> bool:
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_CAPTION else text[: LONGEST_CAPTION - 3] + "..."


def _array(labels: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(labels)
    except ValueError as error:
        raise InputError(f"the labels cannot be made an array ({error}). Give each row as many.") from error


def label_column(labels: ArrayLike | PathLike, inputs: Inputs) -> str | None:
    """The column that `labels` names, or None if it is a file or an array."""
    if not isinstance(labels, str) or isinstance(inputs, Mapping) or os.path.isfile(labels):
        return None
    file, _ = split_key(labels)
    # A missing file is reported as one, not as a missing column.
    return None if file.suffix.lower() in SUFFIXES or labels.startswith(("/", "./", "../")) else labels


def open_labelled(
    inputs: Inputs, labels: ArrayLike | PathLike, specs: Sequence[InputSpec], options: ReadOptions | None, masks: bool
) -> tuple[Examples, str | None]:
    """The rows, and their column of labels if they have one. A column wins over a folder of the same name.

    Where `masks` are expected, a name that is neither is left to be reported as a missing folder.
    """
    if (column := label_column(labels, inputs)) is not None:
        with contextlib.suppress(*[InputError] * (masks or os.path.isdir(column))):
            return Examples(inputs, specs, dataclasses.replace(options or ReadOptions(), label_column=column)), column
    return Examples(inputs, specs, options), None


def written_labels(
    rows: Examples, labels: ArrayLike | PathLike, column: str | None, notices: list[str]
) -> NDArray[Any]:
    """One for each row, as they were written."""
    if column is not None:
        return rows.source.labels()
    if isinstance(labels, str | os.PathLike):
        return read_labels(labels, notices, rows=rows.count)
    return _array(labels)


def open_unlabelled(
    inputs: Inputs,
    column: str | None,
    specs: Sequence[InputSpec],
    options: ReadOptions | None,
    wider: ReadOptions | None,
) -> Examples:
    """Rows that are read like the labelled ones. They may lack the column of labels, and those that `wider` keeps."""
    tries = [
        dataclasses.replace(each or ReadOptions(), label_column=name)
        for name in (column, None)
        for each in (wider, options)
    ]
    for at, each in enumerate(() if isinstance(inputs, Mapping) else tries):
        if each not in tries[at + 1 :] and each != tries[-1]:
            with contextlib.suppress(InputError):
                return Examples(inputs, specs, each)
    return Examples(inputs, specs, options)
