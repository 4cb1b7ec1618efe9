"""Results as CSV, TSV, JSON Lines and JSON."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onnxdrop.errors import OutputError
from onnxdrop.signature import Array
from onnxdrop.writers.digits import spelled
from onnxdrop.writers.records import flatten, is_records

Columns = Mapping[str, Array]
Write = Callable[[Columns], None]

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
# Python's own objects take several times an array's memory, so only this many values exist as objects at a time.
_PIECE_VALUES = 1 << 16
_encode = json.JSONEncoder(allow_nan=False).encode
_ENCODER = msgspec.json.Encoder()


def inert(text: str) -> str:
    """`text`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def records(columns: Columns) -> Iterator[dict[str, Any]]:
    """Each row as plain Python values, with None for what JSON cannot spell."""
    for piece in _pieces(columns):
        yield from _by_row(piece, map(plain, piece.values()))


def plain(values: Array) -> list[Any]:
    """A column's cells, as `records` gives them."""
    if is_records(values):
        counts, fields = flatten(values)
        found = records(fields)
        return [list(itertools.islice(found, count)) for count in counts]
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        values = np.where(np.isfinite(values), values, np.array(None))
    cells: list[Any] = values.tolist()
    return cells


@contextlib.contextmanager
def delimited_writer(path: Path, metadata: Mapping[str, object], delimiter: str) -> Iterator[Write]:
    """A comment line would break ordinary readers, so the metadata is the last cell of the first row."""
    header: list[str] = []
    last_cell = _quote(_encode(metadata))

    def write(columns: Columns) -> None:
        nonlocal last_cell
        names = [
            name + "".join(f".{at}" for at in index)
            for name, values in columns.items()
            for index in np.ndindex(values.shape[1:])
        ]
        if not header:
            header.extend(names)
            titles = (name if re.fullmatch(r"[\w.]+", name) else _quote(name) for name in [*header, "metadata"])
            file.write(delimiter.join(titles) + "\n")
        if names != header:
            raise OutputError("the rows differ in their columns, which CSV cannot hold. Use .jsonl or .parquet.")
        for piece in _pieces(columns):
            tables = (values.reshape(len(values), -1) for values in piece.values() if values.size)
            parts: list[list[str]] = []
            for is_float, alike in itertools.groupby(tables, lambda table: table.dtype.kind == "f"):
                if is_float:
                    parts.append(spelled(np.hstack(list(alike), dtype=np.float64), delimiter))
                else:
                    parts += [_cells(column) for table in alike for column in table.T]
            lines = list(map(delimiter.join, zip(*parts, itertools.repeat(""))))
            lines[0] += last_cell
            last_cell = ""
            file.write("\n".join(lines) + "\n")

    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        yield write


@contextlib.contextmanager
def json_lines_writer(path: Path, metadata: Mapping[str, object]) -> Iterator[Write]:
    """Every line is a row. The first also holds the metadata."""
    pending = {"metadata": msgspec.Raw(_encode(metadata))}

    def write(columns: Columns) -> None:
        for rows in _encodable(columns):
            rows[0] |= pending
            pending.clear()
            file.write(_ENCODER.encode_lines(rows))

    with path.open("wb") as file:
        yield write


@contextlib.contextmanager
def json_writer(path: Path, metadata: Mapping[str, object]) -> Iterator[Write]:
    """One object: the metadata's keys, then `rows`."""
    separator = b"\n"

    def write(columns: Columns) -> None:
        nonlocal separator
        for rows in _encodable(columns):
            file.write(separator + b",\n".join(map(_ENCODER.encode, rows)))
            separator = b",\n"

    with path.open("wb") as file:
        file.write(_encode({**metadata, "rows": []}).removesuffix("]}").encode())
        yield write
        file.write(b"\n]}\n")


def _encodable(columns: Columns) -> Iterator[list[dict[str, Any]]]:
    """Some `records` at a time, for msgspec, which spells numbers faster than `json`. That still escapes the texts."""
    for piece in _pieces(columns):
        cells = (
            plain(values) if values.dtype.kind in "biuf" else [msgspec.Raw(_encode(cell)) for cell in plain(values)]
            for values in piece.values()
        )
        yield _by_row(piece, cells)


def _by_row(names: Iterable[str], cells: Iterable[list[Any]]) -> list[dict[str, Any]]:
    return list(map(dict, map(zip, itertools.repeat(tuple(names)), zip(*cells, strict=True))))


def _pieces(columns: Columns) -> Iterator[Columns]:
    rows = len(next(iter(columns.values())))
    step = max(1, _PIECE_VALUES * rows // max(1, sum(values.size for values in columns.values())))
    for start in range(0, rows, step):
        yield {name: values[start : start + step] for name, values in columns.items()}


def _cells(values: Array) -> list[str]:
    if is_records(values):
        return [_quote(json.dumps(cell, ensure_ascii=False)) for cell in plain(values)]
    if values.dtype.kind == "b":
        return ["true" if value else "false" for value in values.tolist()]
    cells = map(str, values.tolist())
    return list(cells if values.dtype.kind in "iu" else map(_quote, cells))


def _quote(text: str) -> str:
    # Always quoted, or a spreadsheet that splits at semicolons could find a formula inside the text.
    return '"' + inert(text).replace('"', '""') + '"'
