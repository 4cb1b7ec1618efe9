"""The rows of sums and averages with which a spreadsheet may end a table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from onnxdrop.data.feed import Context
from onnxdrop.data.tables.table import Cells, Table, as_text, fold

_TOTALS: Final = frozenset({"total", "totals", "grandtotal", "sum", "average", "mean"})
_MOST_ROWS: Final = 4


def without_totals(table: Table, columns: Sequence[int], context: Context) -> Iterator[Cells]:
    """The table's chunks, less the last rows that one of these columns calls a total."""
    chunks = table.chunks()
    if not table.delimiter or not columns:
        yield from chunks
        return
    last = next(chunks, None)
    for cells in chunks:
        assert last is not None
        yield last
        last = cells
    if last is None:
        return

    def title(cells: Cells, row: int) -> str | None:
        names = (as_text(cell).strip() for cell in replace(cells, rows=cells.rows[row : row + 1]).values[0, columns])
        return next((name for name in names if fold(name).rstrip(":") in _TOTALS), None)

    end = len(last)
    while end > max(len(last) - _MOST_ROWS, 0) and title(last, end - 1):
        end -= 1
    # Where such a word also names rows further up, it is a value like any other.
    above = range(min(len(table.head), last.first + end) if end < len(last) else 0)
    if not above or any(title(table.head, row) for row in above):
        end = len(last)
    for row in range(end, len(last)):
        context.notices.add("total-row", f"{table.name}: left out the row called {title(last, row)!r} at its end.")
    if end:
        yield replace(last, rows=last.rows[:end])
