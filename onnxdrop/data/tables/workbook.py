"""A sheet of a workbook. Its title and header are found as a text file's are, but its cells keep their types."""

import datetime
import itertools
import json
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from onnxdrop.cells import listing
from onnxdrop.data.feed import Context, reading
from onnxdrop.data.tables.header import filled
from onnxdrop.data.tables.layout import chunks_of, find_layout
from onnxdrop.data.tables.table import CHUNK_CELLS, HEAD_ROWS, Cells, Table, as_text
from onnxdrop.errors import InputError
from onnxdrop.extras import require


def open_workbook(path: Path, context: Context, numeric: bool) -> Table:
    """`numeric` says that the table should hold numbers."""
    context.used |= {"sheet", "header", "decimal"}
    opener, lines, widest = _spool(path, context)

    def records(start: int = 1) -> Iterator[tuple[int, list[Any]]]:
        with opener() as file:
            for line, cells in enumerate(map(json.loads, itertools.islice(file, start - 1, None)), start):
                yield line, cells and cells + [None] * (widest - len(cells))

    as_texts = ((line, list(map(as_text, cells))) for line, cells in records())
    head = list(itertools.islice((record for record in as_texts if filled(record[1])), HEAD_ROWS))
    may_have_title = numeric or context.options.header is not False
    names, start, head = find_layout(head, path, context, numeric, may_have_title=may_have_title)

    def chunks() -> Iterator[Cells]:
        return chunks_of(records(start), len(names), max(1, CHUNK_CELLS // len(names)), path, context)

    first = next(chunks_of(records(start), len(names), len(head), path, Context(context.options)))
    return Table(str(path), names, lines - start + 1, first, chunks, context.options.decimal)


def _spool(path: Path, context: Context) -> tuple[Callable[[], IO[str]], int, int]:
    """A sheet is slow to parse, so its rows go to a scratch file as JSON. That file's opener, lines and width."""
    openpyxl = require("openpyxl", "excel", "reading a workbook")
    handle, scratch = tempfile.mkstemp(".jsonl")
    opener = partial(open, scratch, "r", encoding="ascii")
    weakref.finalize(opener, os.remove, scratch)
    encode, lines, widest = json.JSONEncoder(default=_as_shown).encode, 0, 0
    with (
        open(handle, "w", encoding="ascii") as file,
        reading(path, "a workbook"),
        path.open("rb") as source,
        warnings.catch_warnings(action="ignore"),
    ):
        for row in _sheet(openpyxl.load_workbook(source, read_only=True, data_only=True), path, context).values:
            lines, widest = lines + 1, max(widest, len(row))
            file.write(encode(row) + "\n")
    return opener, lines, widest


def _sheet(book: Any, path: Path, context: Context) -> Any:
    shown = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    name = context.options.sheet or (context.hint("sheet") if context.hint("sheet") in shown else shown[0])
    if name not in book:
        raise InputError(f"{path} has no sheet {name!r}, only {listing(shown)}. Name one with --sheet.")
    if len(shown) > 1 and not context.options.sheet:
        context.notices.add(
            "sheet", f"{path} has the sheets {listing(shown)}, and {name!r} is read. --sheet picks another."
        )
    # A sheet's stated size can be wrong. Without it, a row ends at its last cell.
    book[name].reset_dimensions()
    return book[name]


def _as_shown(cell: object) -> str:
    """A date or a time. A workbook stores a day as its midnight."""
    is_day = isinstance(cell, datetime.datetime) and cell.time() == datetime.time()
    return str(cell).removesuffix(" 00:00:00" * is_day)
