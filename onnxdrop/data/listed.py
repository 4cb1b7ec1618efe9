"""A file that lists some of a source's rows, by their numbers or their ids."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from decimal import Decimal
from pathlib import PurePath

import numpy as np

from onnxdrop import limits
from onnxdrop.batch import Batch
from onnxdrop.cells import listing, shorten
from onnxdrop.data import formats
from onnxdrop.data.arrays import Stored
from onnxdrop.data.decoding import load_json, open_text
from onnxdrop.data.feed import Context
from onnxdrop.data.opening import PathLike
from onnxdrop.data.tables.header import TITLE_LINES
from onnxdrop.data.tables.table import Table, as_text, fold
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices
from onnxdrop.options.reading import ReadOptions
from onnxdrop.signature import Array
from onnxdrop.writers.results import FORMAT
from onnxdrop.writers.text import inert

ROW, ID, BARE = "row", "id", ""

Listing = PathLike | int | Iterable[PathLike | int]
_Columns = dict[str, list[str]]


class Listed:
    """`given` holds files, rows' numbers and ids. A file has the column `row` or that of the ids, or only one column.

    Ids count where both the file and the source have them, since they outlast a change in the order of the rows.

    Attributes:
        example: the id of the source's first row, or "" if it has none. It is None until a row is seen.
        met: the entries that matched a row.
    """

    def __init__(self, given: Listing, options: ReadOptions | None) -> None:
        items = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        self._id_column = options.id_column if options else None
        self._lists: dict[str, _Columns] = {"skip": {ROW: [], ID: []}}
        for each in items:
            if isinstance(each, os.PathLike) or (isinstance(each, str) and _is_file(each)):
                self._lists[os.fspath(each)] = _read(each, self._id_column)
            else:
                for role, cells in self._lists["skip"].items():
                    cells.append(str(each) if isinstance(each, str) == (role == ID) else "")
        self._ids, self._rows, self._told = set[str](), set[int](), Notices()
        self.example: str | None = None
        self.met: set[str | int] = set()

    def __len__(self) -> int:
        return sum(max(map(len, columns.values()), default=0) for columns in self._lists.values())

    def holds(self, batch: Batch) -> Array:
        """By row."""
        self.interpret(next(filter(None, batch.ids), "?") if batch.ids else "")
        found = self._rows.intersection(batch.rows.tolist())
        self.met |= found
        held = np.isin(batch.rows, list(found))
        for at, each in enumerate(batch.ids if batch.ids and self._ids else ()):
            # A spreadsheet's guard against formulas is no part of an id, and an image is known by its file's name too.
            if named := self._ids & {_whole(each), inert(each), each if self._id_column else PurePath(each).name}:
                self.met |= named
                held[at] = True
        return held

    def interpret(self, example: str) -> None:
        """Read the entries as ids or as rows' numbers, for a source whose first id is this."""
        if self.example is not None:
            return
        self.example = example
        for where, columns in self._lists.items():
            ids, rows = columns.get(ID, []), columns.get(ROW, [])
            if bare := list(filter(None, columns.get(BARE, ()))):
                # The first may be a header.
                numbers = bare[len(bare) > 1 and _number(bare[0]) is None :]
                are_numbers = None not in map(_number, numbers)
                as_ids = bool(example) and not (are_numbers and _number(example) is None)
                ids, rows = (bare, []) if as_ids else ([], numbers)
                if example and are_numbers:
                    what, other = ("ids", ROW) if as_ids else ("rows' numbers", ID)
                    self._told.add(
                        "skip-list", f"{where} is read as {what}. If that is wrong, give it the header `{other}`."
                    )
            if any(ids) and any(rows) and not example:
                self._told.add(
                    "skip-list",
                    f"{where} lists ids, but the rows have none, so its rows' numbers are used. If the pool has "
                    "changed, give --id-column.",
                )
            for named, row in itertools.zip_longest(ids, rows, fillvalue=""):
                if named and example:
                    self._ids.add(_whole(named))
                elif named and not row:
                    raise InputError(
                        f"{where} lists the id {shorten(named)}, but the rows have none. Give --id-column."
                    )
                elif (number := _number(row)) is not None:
                    self._rows.add(number)
                elif row:
                    raise InputError(
                        f"{where} holds {shorten(row)}, which is no row's number from 0. For ids, give --id-column."
                    )

    def notices(self) -> Notices:
        """Once every row has been seen."""
        notices = Notices(self._told)
        if unmet := sorted((self._ids | self._rows) - self.met, key=str):
            notices.add(
                "skip-unmatched", f"{len(unmet):,} of the rows to skip are not in the input: {listing(unmet, 3)}."
            )
        return notices


def _is_file(text: str) -> bool:
    return formats.split_key(text)[0].suffix.lower() in formats.SUFFIXES


def _read(given: PathLike, id_column: str | None) -> _Columns:
    """By role. Of two columns with one role, the later name's counts."""
    path, key = formats.split_key(os.fspath(given))
    names = {fold(key): ROW if fold(key) == ROW else BARE} if key else {ID: ID, fold(id_column or ID): ID, ROW: ROW}
    context = Context(ReadOptions(header=False))
    # Before the first round there is nothing to list.
    if path.is_file() and path.stat().st_size < 16 and not any(map(str.strip, open_text(path, context).lines())):
        return {}
    document = load_json(open_text(path, context, limits.JSON_BYTES)) if path.suffix == ".json" else None
    if document == []:
        return {}
    if isinstance(document, dict) and document.get("format") == FORMAT["format"]:
        columns = [(name, [row.get(name) for row in document.get("rows", ())]) for name in (ROW, ID)]
    elif isinstance(opened := formats.open_file(path, None, context, words=True), Table):
        cells = np.concatenate([each.sound(slice(0, len(each))).values for each in opened.chunks()])
        lines = () if any(opened.names) else enumerate(cells[:TITLE_LINES], 1)
        start = next((at for at, line in lines if any(fold(as_text(cell)) in names for cell in line)), 0)
        columns = list(zip(map(as_text, cells[start - 1]) if start else opened.names, cells[start:].T, strict=True))
    elif isinstance(opened, Stored):
        columns = [("", opened.whole().ravel().tolist())]
    else:
        columns = [(name, array().whole().ravel().tolist()) for name, array in opened.items() if fold(name) in names]
    held = {fold(name): [as_text(cell).strip() for cell in cells] for name, cells in columns}
    if found := {role: held[name] for name, role in names.items() if name in held}:
        return found
    entries = [as_text(cell).strip() for _, column in columns for cell in column]
    if key or (len(columns) != 1 and len(entries) > len(columns)):
        raise InputError(f"{path} has no column {' or '.join(map(repr, names))}. Pick the rows' own as {path}:COLUMN.")
    # Numbers may all stand on one line.
    return {
        BARE: re.split("[,; ]+", entries[0]) if len(entries) == 1 and re.fullmatch("[0-9,; ]+", entries[0]) else entries
    }


def _whole(cell: str) -> str:
    """A table library turns whole numbers into floats where a cell is missing."""
    return cell[:-2] if re.fullmatch(r"[0-9]+\.0", cell) else cell


def _number(cell: str) -> int | None:
    # 1.000 may be a thousand.
    with contextlib.suppress(ArithmeticError, ValueError):
        if 0 <= (number := Decimal(cell)) < 2**63 and number == int(number) and not cell.endswith(".000"):
            return int(number)
    return None
