"""What could name a table's rows, so that its labels or its features can be looked up in another."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Final

from onnxdrop.data.tables.numbers import is_number
from onnxdrop.data.tables.table import Cells, Table, as_text

# What pandas and R call an index that has no name.
_UNNAMED: Final = re.compile(r"(?i)|index|level_\d|unnamed: 0|rownames?")
MOSTLY: Final = 0.9
# Each is held whole while the labels are joined.
_MOST_TELLING: Final = 8


@dataclass(frozen=True)
class Ids:
    """A cell for each row.

    Attributes:
        name: of their column. It is empty for an index that has none, and None in a table without a header.
        columns: where they are in their table.
        are_files: the rows are images, and these are their paths.
        is_marked: something says that they are ids. Other cells name a row only beside a column of the same name.
    """

    name: str | None
    cells: list[str]
    columns: Sequence[int] = ()
    are_files: bool = False
    is_marked: bool = True

    @property
    def is_index(self) -> bool:
        return self.name is not None and bool(_UNNAMED.fullmatch(self.name))

    @property
    def title(self) -> str:
        return "its index" if self.name == "" else f"its column {self.name or self.columns[0] + 1!r}"

    @cached_property
    def counts(self) -> bool:
        """Whether they only count the rows, from 0 or from 1."""
        return any(all(cell == str(at) for at, cell in enumerate(self.cells, start)) for start in (0, 1))

    @cached_property
    def variety(self) -> float:
        """1 if all differ."""
        return len(set(self.cells)) / len(self.cells)


def id_cells(cells: Cells, columns: Sequence[int]) -> list[str]:
    return [" ".join(map(as_text, row)).strip() for row in cells.take(columns).tolist()]


def telling_columns(table: Table, columns: Iterable[int]) -> list[int]:
    """A few of these in which nearly every row has a cell of its own, with texts ahead of numbers."""
    heads = {at: id_cells(table.head, [at]) for at in columns if table.names[at]}
    telling = [at for at, cells in heads.items() if len(set(cells)) > MOSTLY * len(cells)]
    return sorted(telling, key=lambda at: all(map(is_number, heads[at])))[:_MOST_TELLING]


def read_ids(table: Table, chunks: Iterable[Cells], choices: Iterable[Sequence[int]]) -> list[Ids]:
    """For each choice of columns."""
    found: dict[tuple[int, ...], list[str]] = {tuple(columns): [] for columns in choices if columns}
    for cells in chunks if found else ():
        for columns, ids in found.items():
            ids += id_cells(cells, columns)

    def name(columns: Sequence[int]) -> str | None:
        is_told = any(table.names) or columns[0] in table.index_columns
        return ",".join(table.names[column] for column in columns).strip(",") if is_told else None

    return [Ids(name(columns), ids, columns) for columns, ids in found.items() if ids]


def joined_ids(parts: Sequence[Sequence[Ids]]) -> list[Ids]:
    """Those that each of several tables has, for the rows of one after another."""
    by_name = [{each.name: each.cells for each in part} for part in parts]
    shared = [first for first in parts[0] if all(first.name in each for each in by_name)]
    return [replace(first, cells=[cell for each in by_name for cell in each[first.name]]) for first in shared]
