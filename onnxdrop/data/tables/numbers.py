"""Numbers as spreadsheets write them."""

import contextlib
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from onnxdrop.cells import shorten
from onnxdrop.data.tables.table import Cells, Table, as_text
from onnxdrop.errors import InputError, RowError
from onnxdrop.signature import Array

_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,4})?", re.IGNORECASE)
_ANY = re.compile(r"[+-]?[.,]?\d[\d.,' ]*(e[+-]?\d+)?", re.IGNORECASE)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:(?:([,' ])\d{3})(?:\1\d{3})*|(?:,\d\d)+,\d{3})(?:\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}([.' ])\d{3}(?:\1\d{3})*(?:,\d*)?"),
}
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2019": "'", "\u200b": None})
# Full-width digits and signs, as East Asian keyboards type them, and the spaces that group thousands.
_TYPOGRAPHY |= {code + 0xFEE0: chr(code) for code in b"0123456789+-.,"} | dict.fromkeys((0xA0, 0x2009, 0x202F), " ")
_TRUTH = {"true": "1", "false": "0"}
_GAPS = {"", "-", "?", "na", "n/a", "nan", "null", "none", "<na>", "\\n", "#n/a"}
_MISSING = {*_GAPS, "inf", "-inf", "#value!", "#div/0!", "#ref!"}
_USUAL_GAPS = frozenset({None, "", "?", "NA", "N/A", "null", "NULL"})


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    cell = _clean(cell)
    return _ANY.fullmatch(cell) is not None or cell.lower() in _TRUTH


def is_gap(cell: str) -> bool:
    """Whether the cell says that its value is not known."""
    return cell.strip().lower() in _GAPS


def is_missing(cell: str) -> bool:
    """Whether the cell is a gap, or stands for a number that could not be computed."""
    return cell.strip().lower() in _MISSING


def plain_number(cell: str, mark: str = ".") -> str | None:
    """The cell as `float` reads it, or None if it is no number under this decimal mark."""
    cell = _clean(cell)
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(r"[,' ]" if mark == "." else r"[.' ]", "", cell)
    if mark == ",":
        cell = "" if "." in cell else cell.replace(",", ".")
    return cell if _PLAIN.fullmatch(cell) else _TRUTH.get(cell.lower())


class NumberReader:
    """Reads the numbers of some columns of a table, all with one decimal mark: `fallback`, if no cell shows it."""

    def __init__(self, table: Table, columns: list[int], fallback: str | None = None) -> None:
        self._table, self._columns, self._fallback = table, columns, fallback
        self._decimal = table.decimal

    def read(self, cells: Cells, columns: list[int], takes_gaps: Array, exact: bool = False) -> Array:
        """Finite numbers, [rows, columns], and NaN for a gap in a column that `takes_gaps`.

        With `exact`, they are int64 where float64 would round whole numbers.
        """
        for way in (Cells.numbers, self._read_lines, partial(self._read_block, takes_gaps=takes_gaps)):
            values = way(cells, columns)
            if values is not None and (np.isfinite(values) | (np.isnan(values) & takes_gaps)).all():
                break
        else:
            values = np.empty((len(cells), len(columns)))
            for (row, at), cell in np.ndenumerate(cells.take(columns)):
                is_left_out = takes_gaps[at] and is_gap(as_text(cell))
                values[row, at] = np.nan if is_left_out else self._read_one(cell, cells, row, columns[at])
        if exact and values.dtype.kind == "f" and np.abs(values).max(initial=0) >= 2**53:
            spelled = (self.spell(cell) if isinstance(cell, str) else str(cell) for cell in cells.take(columns).flat)
            with contextlib.suppress(ArithmeticError):
                decimals = [Decimal(text or "") for text in spelled]
                if all(value == int(value) for value in decimals):
                    return np.array(list(map(int, decimals)), np.int64).reshape(values.shape)
        return values

    def spell(self, cell: str) -> str | None:
        return plain_number(cell, self._decimal or ".")

    def find_decimal_mark(self, cells: Iterable[object]) -> None:
        """Once one of `cells` has a mark, learn the decimal one from the first cell in the table that shows it."""
        if self._decimal is not None or not any(map(_is_marked, cells)):
            return
        doubtful = None
        for chunk in self._table.chunks():
            for cell in map(_clean, filter(_is_marked, chunk.take(self._columns).flat)):
                if not _EITHER.fullmatch(cell):
                    last = max(".,", key=cell.rfind)
                    self._decimal = last if cell.count(last) == 1 else ".,".replace(last, "")
                    return
                if "," in cell or self._table.delimiter == ";":
                    doubtful = doubtful or cell
        if doubtful and not self._fallback:
            raise InputError(
                f"{self._table.name} holds {doubtful!r}, whose mark may start the decimals or group the thousands. "
                "Give the decimal mark, as --decimal ',' or --decimal '.'."
            )
        # Between commas, and in JSON, a point is a point, whatever another file had.
        self._decimal = (self._fallback or ".") if doubtful or self._table.delimiter not in (",", None) else "."

    def _read_lines(self, cells: Cells, columns: list[int]) -> Array | None:
        """Plain numbers, by NumPy's parser, which makes no object of a cell. None if they need a closer look."""
        if not isinstance(lines := cells.rows, list):
            return None
        # A comma fails to parse, unless it is known to be the decimal mark. A point would not.
        if self._decimal != "." and any("." in line for line in lines):
            return None
        if self._decimal == "," != cells.delimiter:
            lines = [line.replace(",", ".") for line in lines]
        try:
            return np.loadtxt(lines, delimiter=cells.delimiter, usecols=columns, comments=None, ndmin=2)
        except ValueError:
            return None

    def _read_block(self, cells: Cells, columns: list[int], takes_gaps: Array) -> Array | None:
        block = cells.take(columns)
        if takes_gaps.any():
            with contextlib.suppress(TypeError):
                gaps = np.fromiter(map(_USUAL_GAPS.__contains__, block.flat), bool, block.size)
                block[gaps.reshape(block.shape)] = "nan"
        try:
            text = "\0".join(block.ravel().tolist())
            are_texts = True
        except TypeError:
            # A cell that is a number has no decimal mark, whatever the texts beside it have.
            text, are_texts = "\0".join(cell for cell in block.flat if isinstance(cell, str)), False
        if "," in text or "." in text:
            self.find_decimal_mark(block.flat)
        if "_" in text or (self._decimal == "," and "." in text):
            return None
        try:
            if self._decimal == "," and are_texts:
                return np.array(text.replace(",", ".").split("\0"), np.float64).reshape(block.shape)
            return block.astype(np.float64)
        except (TypeError, ValueError, OverflowError):
            return None

    def _read_one(self, cell: object, cells: Cells, row: int, column: int) -> float:
        spelled = self.spell(cell) if isinstance(cell, str) else cell
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(value := float(spelled)):  # type: ignore[arg-type]
                return value
        place = self._table.place(cells, row, column)
        if cell is None or (isinstance(cell, str) and not cell.strip()):
            raise RowError(f"{place} is empty, where a number is expected. Fill it in, or remove the row.")
        cure = "Correct it, or leave the column out with --exclude or --id-column."
        if isinstance(cell, str) and spelled is None and is_number(cell):
            cure = f"The file's decimal mark is taken to be {self._decimal or '.'!r}. Correct it, or give --decimal."
        elif cells.first + row == 0 and self._table.delimiter and not any(self._table.names):
            cure += " If this row is the header, give --header."
        raise RowError(f"{place} holds {shorten(cell)}, which is not a finite number. {cure}")


def _is_marked(cell: Any) -> TypeGuard[str]:
    return isinstance(cell, str) and ("." in cell or "," in cell) and is_number(cell)


def _clean(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_TYPOGRAPHY)).strip()
