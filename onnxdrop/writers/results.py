"""Choosing a result format, and giving the file its name only once it is whole."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop.atomic import replacing
from onnxdrop.cells import listing
from onnxdrop.errors import OptionError, OutputError
from onnxdrop.signature import Array
from onnxdrop.writers import npz, parquet, text

FORMAT = {"format": "onnxdrop.results", "version": 1}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".npz", *DELIMITERS, ".json", ".jsonl", ".parquet")


def check_suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise OptionError(f"cannot tell the format of {path}. End its name with one of {', '.join(SUFFIXES)}.")
    return suffix


def check_format(path: str | os.PathLike[str]) -> None:
    """Refuse, before the work, a format that is unknown or whose package is missing."""
    if check_suffix(path) == ".parquet":
        parquet.require_parquet()


@contextlib.contextmanager
def write_results(
    path: str | os.PathLike[str], metadata: Mapping[str, object], row_axes: Mapping[str, int] | None = None
) -> Iterator[Callable[[Mapping[str, ArrayLike]], None]]:
    """Yield a function that appends rows, given as arrays by name with rows first. The suffix chooses the format.

    Args:
        metadata: stored as JSON, after the format's name and version.
        row_axes: for .npz, the axis to which an array's rows move. It is read when the block ends.
    """
    suffix = check_suffix(path)
    if taken := metadata.keys() & {*FORMAT, "rows"}:
        raise OptionError(f"the metadata key {min(taken)!r} belongs to the file format. Choose another.")
    stored = {**FORMAT, **metadata}
    try:
        json.dumps(stored, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise OptionError(f"the metadata cannot be stored as JSON: {error}. Give plain Python values.") from None
    ranks: dict[str, int] = {}

    def append(given: Mapping[str, ArrayLike]) -> None:
        columns = _checked(given, ranks)
        if len(next(iter(columns.values()))):
            ranks.update({name: values.ndim for name, values in columns.items()})
            write(columns)

    with replacing(path) as temporary:
        if suffix == ".npz":
            writer = npz.npz_writer(temporary, stored, {} if row_axes is None else row_axes)
        elif suffix == ".parquet":
            writer = parquet.parquet_writer(temporary, stored)
        elif suffix in DELIMITERS:
            writer = text.delimited_writer(temporary, stored, DELIMITERS[suffix])
        else:
            writer = (text.json_writer if suffix == ".json" else text.json_lines_writer)(temporary, stored)
        with writer as write:
            yield append
            if not ranks:
                raise OutputError(f"there are no rows to write to {path}.")


def _checked(given: Mapping[str, ArrayLike], ranks: Mapping[str, int]) -> dict[str, Array]:
    """The columns as arrays, in the order of the earlier ones, whose `ranks` they must have."""
    columns = {name: np.asarray(values) for name, values in given.items()}
    if "metadata" in columns:
        raise OptionError("the column name 'metadata' belongs to the file format. Choose another.")
    if len({values.shape[:1] for values in columns.values()}) != 1 or not all(v.ndim for v in columns.values()):
        shapes = listing([(name, values.shape) for name, values in columns.items()]) or "none"
        raise OutputError(f"the columns need their rows first, and as many each, but they are: {shapes}.")
    if ranks and ranks != {name: values.ndim for name, values in columns.items()}:
        raise OutputError(f"later rows must have the columns of the first, {listing(list(ranks))}, in the same ranks.")
    return {name: columns[name] for name in ranks or columns}
