"""Choosing a result format, and giving the file its name only once it is whole."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxdrop.atomic import replacing
from onnxdrop.data.writers import npz, parquet, text
from onnxdrop.data.writers.text import Write
from onnxdrop.errors import OptionError

FORMAT = {"format": "onnxdrop.results", "version": 1}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (".npz", *DELIMITERS, ".json", ".jsonl", ".parquet")


def check_suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise OptionError(f"cannot tell the format of {path}. End its name with one of {', '.join(SUFFIXES)}.")
    return suffix


@contextlib.contextmanager
def write_results(
    path: str | os.PathLike[str], metadata: Mapping[str, object], row_axes: Mapping[str, int] | None = None
) -> Iterator[Write]:
    """Yield a function that appends rows, given as arrays by name with rows first. The suffix chooses the format.

    Args:
        metadata: stored as JSON, after the format's name and version.
        row_axes: for .npz, the axis to which an array's rows move. It is read when the block ends.
    """
    suffix = check_suffix(path)
    stored = {**FORMAT, **metadata}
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
            yield write
