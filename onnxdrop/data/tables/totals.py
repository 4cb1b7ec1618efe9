"""The rows of sums and averages with which a spreadsheet may end a table."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final

from onnxdrop.data.feed import Context
from onnxdrop.data.tables.table import IN_MEMORY, Cells, Table, as_text, fold

_TOTALS: Final = frozenset({"total", "totals", "grandtotal", "sum", "subtotal", "all", "average", "avg", "mean"})
_MOST_ROWS: Final = 4


def without_totals(table: Table, columns: Sequence[int], context: Context) -> Iterator[Cells]:
    """A file's chunks, less the last rows that one of these columns calls a total."""
    chunks = table.chunks()
    if table.name == IN_MEMORY or not columns:
        yield from chunks
        return
    last = next(chunks, None)
    for cells in chunks:
        assert last is not None
        yield last
        last = cells
    if last is None:
        return

    def titles(cells: Cells) -> list[str | None]:
        rows = ([as_text(cell).strip() for cell in row] for row in cells.take(columns))
        return [next((name for name in row if fold(name).rstrip(":") in _TOTALS), None) for row in rows]

    ending = list(itertools.takewhile(bool, titles(replace(last, rows=last.rows[-_MOST_ROWS:]))[::-1]))
    # Where such a word names other rows too, or all of them, it is a value like any other.
    if ending:
        counts = Counter(title for cells in table.chunks() for title in titles(cells))
        ending = ending if counts[None] and all(counts[title] == 1 for title in ending) else []
    for title in reversed(ending):
        context.notices.add("total-row", f"{table.name}: left out the row called {title!r} at its end.")
    end = len(last) - len(ending)
    if end:
        yield replace(last, rows=last.rows[:end])
