"""A file that lists some of a source's rows, by their numbers or their ids."""

import os
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import numpy as np

from onnxdrop.cells import listing, shorten
from onnxdrop.data import formats, limits
from onnxdrop.data.arrays import Stored
from onnxdrop.data.decoding import load_json, open_text
from onnxdrop.data.feed import Context
from onnxdrop.data.options import ReadOptions
from onnxdrop.data.source import Batch, PathLike
from onnxdrop.data.tables.table import Table, as_text, fold
from onnxdrop.errors import InputError
from onnxdrop.signature import Array
from onnxdrop.writers.results import FORMAT
from onnxdrop.writers.text import inert

ROW, ID, BARE = "row", "id", ""

Listing = PathLike | Iterable[PathLike | int]


class Listed:
    """`given` holds files, and rows' numbers. A file has the column `row` or the ids' column, or only one column.

    Ids count where both the file and the source have them, since they outlast a change in the order of the rows.
    """

    def __init__(self, given: Listing, options: ReadOptions | None) -> None:
        items = [given] if isinstance(given, str | os.PathLike) else list(given)
        names = {fold(name): ID for name in ((options and options.id_column) or ID, ID)} | {ROW: ROW}
        self._lists = {os.fspath(each): _read(each, names) for each in items if isinstance(each, str | os.PathLike)}
        self._lists["skip"] = {ROW: [str(each) for each in items if not isinstance(each, str | os.PathLike)]}
        self._wanted: dict[bool, tuple[set[str], set[int]]] = {}
        self.met: set[str | int] = set()

    def __len__(self) -> int:
        return sum(max(map(len, columns.values()), default=0) for columns in self._lists.values())

    def holds(self, batch: Batch) -> Array:
        """By row."""
        ids, rows = self.wanted(batch.ids is not None)
        found = [rows & {row} for row in batch.rows.tolist()]
        # A spreadsheet's guard against formulas is no part of an id, and an image is known by its file's name too.
        spellings = ({each, inert(each), PurePath(each).name} for each in batch.ids or ())
        named = [ids & each for each in spellings] if ids else [set()] * len(found)
        self.met.update(*found, *named)
        return np.array([bool(row or each) for row, each in zip(found, named, strict=True)])

    def wanted(self, has_ids: bool) -> tuple[set[str], set[int]]:
        if has_ids not in self._wanted:
            ids, rows = set[str](), set[int]()
            for where, columns in self._lists.items():
                if has_ids and columns.keys() & {ID, BARE}:
                    ids.update(columns.get(ID) or columns.get(BARE, ()))
                elif ID in columns and ROW not in columns:
                    raise InputError(f"{where} lists ids, but the input's rows have none. Give --id-column.")
                else:
                    rows.update(_number(cell, where) for cell in columns.get(ROW) or columns.get(BARE) or ())
            self._wanted[has_ids] = ids, rows
        return self._wanted[has_ids]

    def notices(self) -> list[str]:
        """Once every row has been seen."""
        unmet = sorted({each for sets in self._wanted.values() for kind in sets for each in kind} - self.met, key=str)
        return [f"{len(unmet):,} of the rows to skip are not in the input: {listing(unmet, 3)}."] * bool(unmet)


def _read(given: PathLike, names: dict[str, str]) -> dict[str, list[str]]:
    """The cells of the columns that `names` knows, by their role."""
    path, key = formats.split_key(os.fspath(given))
    names = {fold(key): ROW if fold(key) == ROW else BARE} if key else names
    context = Context(ReadOptions(header=False))
    # Before the first round there is nothing to list.
    if path.is_file() and path.stat().st_size < 16 and not any(map(str.strip, open_text(path, context).lines())):
        return {}
    document = load_json(open_text(path, context, limits.JSON_BYTES)) if path.suffix == ".json" else None
    if isinstance(document, dict) and document.get("format") == FORMAT["format"]:
        columns = [(name, [row.get(name) for row in document.get("rows", ())]) for name in (ROW, ID)]
    elif isinstance(opened := formats.open_file(path, None, context, words=True), Table):
        cells = np.concatenate([each.sound(slice(0, len(each))).values for each in opened.chunks()])
        headed = not any(opened.names) and any(fold(as_text(cell)) in names for cell in cells[0])
        columns = list(zip(map(as_text, cells[0]) if headed else opened.names, cells[int(headed) :].T, strict=True))
    elif isinstance(opened, Stored):
        columns = [("", opened.whole().ravel().tolist())]
    else:
        columns = [(name, array().whole().ravel().tolist()) for name, array in opened.items() if fold(name) in names]
    known = [(names[fold(name)], cells) for name, cells in columns if fold(name) in names]
    if not known and (key or len(columns) != 1):
        raise InputError(f"{path} has no column {' or '.join(map(repr, names))}. Pick the rows' own as {path}:COLUMN.")
    found = {role: _texts(cells) for role, cells in known or [(BARE, columns[0][1])]}
    return {role: cells for role, cells in found.items() if cells}


def _texts(cells: Sequence[object]) -> list[str]:
    return [text for cell in cells if (text := as_text(cell).strip())]


def _number(cell: str, where: str) -> int:
    digits = cell.removesuffix(".0")
    if not (digits.isascii() and digits.isdigit() and len(digits) < 19):
        raise InputError(f"{where} holds {shorten(cell)}, which is no row's number from 0. For ids, give --id-column.")
    return int(digits)
