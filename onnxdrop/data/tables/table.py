"""What the table formats have in common."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop import limits
from onnxdrop.cells import listing, objects, shorten
from onnxdrop.errors import InputError, RowError
from onnxdrop.options.reading import KEYS, ReadOptions
from onnxdrop.signature import Array

# A chunk holds about this many cells.
CHUNK_CELLS = 1 << 15
# The first rows, by which a table's columns are told apart.
HEAD_ROWS = 200
# What messages call rows that came from a program.
IN_MEMORY = "the input"
# The columns of rows that are lists of two texts.
PAIR_NAMES = ("first text", "second text")
TEXT_NAMES = re.compile(r"(text|sentence|review|comment|content|tweet|message)s?\d?")


@dataclass(frozen=True)
class ByColumn:
    """Rows as a vector for each column: of numbers if it holds nothing else, and otherwise of objects."""

    columns: Sequence[Array]

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, rows: slice) -> "ByColumn":
        return ByColumn([column[rows] for column in self.columns])


@dataclass(frozen=True)
class Cells:
    """Some rows of a table.

    Attributes:
        rows: objects, [rows, columns]; typed columns; or lines without quotes, which are split only on demand.
        first: the number of rows before these.
        lines: the line on which each row starts, if the format has lines.
        delimiter: splits `rows`, where they are lines.
        faults: what is wrong with the rows that could not be split, by their number in the table.
    """

    rows: Array | ByColumn | list[str]
    first: int
    lines: Sequence[int] | None = None
    delimiter: str = ","
    faults: Mapping[int, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    def sound(self, part: slice) -> "Cells":
        """Some of the rows, if none of them has a fault."""
        if faults := [text for row, text in self.faults.items() if part.start <= row - self.first < part.stop]:
            raise RowError(faults[0])
        whole = part.stop - part.start == len(self)
        return (
            self
            if whole
            else Cells(self.rows[part], self.first + part.start, self.lines and self.lines[part], self.delimiter)
        )

    @cached_property
    def values(self) -> Array:
        """Objects, [rows, columns]."""
        if isinstance(self.rows, ByColumn):
            return self.take(range(len(self.rows.columns)))
        if not isinstance(self.rows, list):
            return self.rows
        reader = csv.reader(self.rows, delimiter=self.delimiter, quoting=csv.QUOTE_NONE, skipinitialspace=True)
        return np.array(list(reader), object)

    def take(self, columns: Sequence[int]) -> Array:
        """Objects, [rows, these columns]."""
        if not isinstance(self.rows, ByColumn):
            return self.values[:, columns]
        block = np.empty((len(self), len(columns)), object)
        for at, column in enumerate(columns):
            block[:, at] = self.rows.columns[column]
        return block

    def column(self, column: int) -> Array:
        return self.take([column])[:, 0]

    def numbers(self, columns: Sequence[int]) -> Array | None:
        """[rows, these columns], if the format holds all of them as numbers."""
        if not isinstance(self.rows, ByColumn):
            return None
        vectors = [self.rows.columns[column] for column in columns]
        return None if any(each.dtype == object for each in vectors) else np.array(vectors).T

    def may_hold_objects(self, column: int) -> bool:
        return not isinstance(self.rows, ByColumn) or self.rows.columns[column].dtype == object


@dataclass(frozen=True)
class Table:
    """An opened table.

    Attributes:
        names: of the columns; empty strings where there is no header.
        head: the first rows.
        decimal: the decimal mark of numbers written as text, if it is known.
        delimiter: of a delimited file.
        ordered: the order of the columns is part of the format, which that of JSON's keys is not.
        index_columns: those that hold the index of a data frame.
        index: the levels of such an index that are no columns, by name. Each gives its cells for a slice of rows.
        guessed_page: as in `TextFile`.
    """

    name: str
    names: Sequence[str]
    total: int
    head: Cells
    chunks: Callable[[], Iterator[Cells]]
    decimal: str | None = None
    delimiter: str | None = None
    ordered: bool = True
    index_columns: tuple[int, ...] = ()
    index: Sequence[tuple[str, Callable[[slice], Array]]] = ()
    guessed_page: str | None = None

    def with_index(self) -> "Table":
        """With every level of the index as a column, after the others."""
        if not self.index:
            return self

        def widened(cells: Cells) -> Cells:
            assert isinstance(cells.rows, ByColumn)
            levels = [level(slice(cells.first, cells.first + len(cells))) for _, level in self.index]
            return replace(cells, rows=ByColumn([*cells.rows.columns, *levels]))

        names = [*self.names, *(name for name, _ in self.index)]
        return replace(
            self,
            names=names,
            head=widened(self.head),
            chunks=lambda: map(widened, self.chunks()),
            index_columns=(*self.index_columns, *range(len(self.names), len(names))),
            index=(),
        )

    def place(self, cells: Cells, row: int, column: int) -> str:
        line = "" if cells.lines is None else f" (line {cells.lines[row]})"
        name = f" ({shorten(self.names[column])})" if self.names[column] else ""
        return f"{self.name}, row {cells.first + row + 1}{line}, column {column + 1}{name}"

    def find(self, name: str) -> int | None:
        """The column of that name. An exact match wins over one that differs in case, spaces or underscores."""
        exact, loose = self._index
        found = (exact.get(name) or loose.get(fold(name))) if name.strip() else None
        if found and len(found) > 1:
            raise InputError(
                f"{self.name} has {len(found)} columns named {name!r}, at {listing([at + 1 for at in found])}. "
                "Rename one, or give its position."
            )
        return found[0] if found else None

    def select(self, selection: str) -> list[int]:
        """The columns that a list of names, positions from 1, and ranges `first:last` stands for."""
        if (whole := self.find(selection)) is not None:
            return [whole]
        return [column for item in selection.split(",") for column in self._range(item.strip())]

    def titles(self, columns: Iterable[int]) -> str:
        return listing([self.names[column] or column + 1 for column in columns], 4)

    def describe_columns(self) -> str:
        if any(self.names):
            return f"Its {len(self.names)} columns are {listing(self.names)}."
        return f"It has {len(self.names)} columns and no header."

    @cached_property
    def _index(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        exact: dict[str, list[int]] = {}
        loose: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            exact.setdefault(name, []).append(column)
            loose.setdefault(fold(name), []).append(column)
        return exact, loose

    def _one(self, item: str) -> int | None:
        column = self.find(item)
        return self._position(item) if column is None else column

    def _position(self, item: str) -> int | None:
        return int(item) - 1 if re.fullmatch(r"[0-9]{1,9}", item) and 1 <= int(item) <= len(self.names) else None

    def _range(self, item: str) -> Sequence[int]:
        if (column := self._one(item)) is not None:
            return [column]
        for mark in re.finditer(":|-", item):
            start, end = item[: mark.start()].strip(), item[mark.end() :].strip()
            first = self._one(start) if start else 0
            last = self._one(end) if end else len(self.names) - 1
            # Under a header of numbers, one end may be a name by chance.
            positions = self._position(start), self._position(end)
            if None not in positions and None in (self.find(start), self.find(end)):
                first, last = positions
            if first is not None and last is not None and first <= last and (mark[0] == ":" or (start and end)):
                return range(first, last + 1)
        raise InputError(
            f"{self.name} has no column {item!r}. {self.describe_columns()} Give a name, a position from 1, "
            "or a range such as 2:9."
        )


def table_of(columns: Mapping[str, Any]) -> Table:
    """From sequences in memory, by name."""
    lengths = {
        len(cells) if isinstance(cells, Sized) and not isinstance(cells, str) else 0 for cells in columns.values()
    }
    if len(lengths) != 1 or 0 in lengths:
        raise InputError(f"the columns {listing(list(columns))} must be lists of one length, with a cell for each row.")
    rows = ByColumn([as_vector(cells) for cells in columns.values()])
    # Each column of each chunk costs a call, so a chunk is long unless its rows are huge.
    step = max(1, min(8192, 32 * CHUNK_CELLS // len(columns)))

    def chunks() -> Iterator[Cells]:
        return (Cells(rows[start : start + step], start) for start in range(0, len(rows), step))

    return Table(IN_MEMORY, list(map(str, columns)), len(rows), Cells(rows[:HEAD_ROWS], 0), chunks)


def as_vector(cells: Any) -> Array:
    """A column for `ByColumn`."""
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biufO":
        return cells
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "Mm":
        # `float` would take NumPy's times for numbers.
        return cells.astype(str).astype(object)
    return objects(list(cells))


def check_width(path: Path, columns: int) -> None:
    if columns > limits.COLUMNS:
        raise InputError(f"{path} has over {limits.COLUMNS:,} columns, which is the limit. Use .npy.")


def mentioned_columns(options: ReadOptions) -> str:
    """Every option that names columns, joined by commas."""
    selections = [options.columns] if isinstance(options.columns, str) else options.columns
    return ",".join([*selections, *(getattr(options, name) or "" for name in KEYS[1:])])


def fold(name: str) -> str:
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def as_text(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    # JSON can spell half of a surrogate pair, which no encoder accepts.
    return text if text.isascii() else text.encode(errors="replace").decode()
