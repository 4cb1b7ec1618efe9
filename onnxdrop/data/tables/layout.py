"""Where the table lies among the records of a text file or a sheet, and its rows in chunks."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxdrop.data.feed import Context
from onnxdrop.data.tables.header import Record, below_title, counts_up, has_header, usual_size
from onnxdrop.data.tables.table import Cells, as_text, check_width
from onnxdrop.errors import InputError

# A line's number, and its cells or the line itself.
_Unsplit = tuple[int, list[Any] | str]


class TableLayout(NamedTuple):
    """A name for each column, which is empty without a header; the first line of data; and the first records of it."""

    names: list[str]
    start: int
    records: list[Record]


def find_layout(
    records: list[Record], path: Path, context: Context, numeric: bool, *, may_have_title: bool, lone: bool = False
) -> TableLayout:
    """From the first records that hold something. `lone` says that the first is the name of the only column."""
    if not records:
        raise InputError(f"{path} holds no rows.")
    check_width(path, usual_size(len(cells) for _, cells in records))
    if may_have_title:
        records = below_title(records, path, context, numeric)
    names: list[str] = []
    start = records[0][0]
    if has_header(records, path, context, numeric):
        start += 1
        names, records = [" ".join(cell.split()) for cell in records[0][1]], records[1:]
        names[0] = names[0].removeprefix("#").strip() or names[0]
        if not records:
            raise InputError(f"{path} holds a header and no rows. If that line is data, give --no-header.")
        if len(names) == len(records[0][1]) + 1 and names[0] == "#":  # as numpy.savetxt writes it
            del names[0]
        elif not lone and _extent(names) + 1 == usual_size(_extent(row) for _, row in records) and counts_up(records):
            names.insert(0, "")  # R leaves the column of row names out of the header
    width = _extent(names) if names else usual_size(_extent(cells) for _, cells in records)
    # A last column that is seldom filled is still a column.
    width = max(width, 0 if names else min(len(records[0][1]), max(_extent(cells) for _, cells in records)))
    return TableLayout(names[:width] or [""] * width, start, records)


def chunks_of(
    records: Iterable[_Unsplit],
    width: int,
    step: int,
    path: Path,
    context: Context,
    joint: str | None = None,
) -> Iterator[Cells]:
    """With a `joint`, rows are kept as lines with that delimiter, and a record may be such a line already."""
    rows: list[Any] = []
    lines: list[int] = []
    faults: dict[int, str] = {}

    def chunk() -> Cells:
        return Cells(rows if joint else np.array(rows, object), done, lines, joint or ",", faults)

    def tell(where: str) -> None:
        what = f"{blank} blank {'line' if blank == 1 else 'lines'} {where}, from line {first_blank} on"
        context.notices.add("blank-lines", f"{path}: skipped {what}. Row numbers do not count them.", about=str(path))

    done = blank = reported = first_blank = hollow = 0
    if context.stated and all(each.missing is not None for each in context.stated):
        records = _with_rows_of_gaps(records, width)
    for line, cells in records:
        if isinstance(cells, list) and (len(cells) != width or not as_text(cells[0]).strip()):
            if not (_extent(cells) or isinstance(cells, _Gaps)):
                blank, first_blank, hollow = blank + 1, first_blank or line, hollow + (len(cells) == width)
                continue
            if len(cells) < width or _extent(cells) > width:
                cure = "Put the cell in double quotes" if width == 1 else "Correct the line"
                faults[done + len(rows)] = (
                    f"{path}, row {done + len(rows) + 1} (line {line}) has {len(cells)} cells, but the table has "
                    f"{width} columns. {cure}, or give --delimiter if the file was split wrongly."
                )
            cells = (cells + [""] * (width - len(cells)))[:width]
        if blank > reported:
            if done or rows or hollow:
                tell("between rows")
            else:
                blank = first_blank = 0
            reported, hollow = blank, 0
        rows.append(joint.join(cells) if joint and isinstance(cells, list) else cells)
        lines.append(line)
        if len(rows) == step:
            yield chunk()
            done, rows, lines, faults = done + step, [], [], {}
    # Blank lines at the ends shift nothing, but a line of empty cells may be a row.
    if hollow:
        tell("in all")
    if rows:
        yield chunk()


class _Gaps(list[Any]):
    """A row of empty cells."""


def _with_rows_of_gaps(records: Iterable[_Unsplit], width: int) -> Iterator[_Unsplit]:
    """For a model that fills in every column: empty cells are a row, unless only such follow, as in a spreadsheet."""
    waiting: list[_Unsplit] = []
    for line, cells in records:
        if isinstance(cells, list) and not _extent(cells):
            waiting.append((line, cells))
            continue
        yield from ((at, _Gaps(empty) if len(empty) == width else empty) for at, empty in waiting)
        waiting.clear()
        yield line, cells
    yield from waiting


def _extent(cells: list[Any]) -> int:
    """The number of cells up to the last that holds something."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if as_text(cell).strip()), 0)
